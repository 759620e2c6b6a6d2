# The recipe of the shipped model that learns from crossed pairs. docs/results.md gives its scores.
extends: logic-quick
data:
  generated_pairs: 400000
  generated_tests: 2000
model:
  width: 96
  steps: 12
  norm: post
  segment_embedding: false
  pair_encoder: siamese
  siamese: {hidden: 192}
  attention: {experts: 1, top_k: 1, heads: 4, head_dim: 24, positions: geometric}
  feed_forward: {hidden: 128}
loss:
  extra: [crossed-pairs]
  act_weight: 0.003
optimizer:
  learning_rate: 4e-3
train:
  updates: 16000
  batch_tokens: 1024
  curriculum: 1000
  validate_every: 2000
  validation_examples: 3000
  checkpoint_every: 1000
