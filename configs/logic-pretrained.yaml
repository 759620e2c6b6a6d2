# The recipe of the shipped model that learns with hints. docs/results.md gives its scores.
extends: logic-quick
data:
  generated_pairs: 400000
  generated_tests: 2000
model:
  width: 96
  steps: 16
  norm: post
  attention: {heads: 4}
  feed_forward: {hidden: 128}
loss:
  hint_weight: 20
  act_weight: 0
  act_warmup: 0
optimizer:
  learning_rate: 4e-3
train:
  updates: 13000
  batch_tokens: 1024
  buckets: 3
  curriculum: 2000
  validate_every: 1000
  validation_examples: 3000
  checkpoint_every: 250
