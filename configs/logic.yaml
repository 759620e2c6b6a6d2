# A SUT that learns logical inference from the published pairs and their labels alone.
# docs/results.md gives its scores and time, and says how it departs from the paper's.
extends: logic-quick
data:
  notation: compact
model:
  width: 96
  steps: 10
  dtype: bfloat16
  attention: {heads: 4}
  feed_forward: {experts: 6, hidden: 96}
loss:
  act_weight: 0.002
  act_warmup: 30000
optimizer:
  learning_rate: 3e-3
  schedule: wsd
  decay_share: 0.6
train:
  updates: 50000
  batch_tokens: 1280
  buckets: 3
  curriculum: 1500
  ema: 0.998
  log_every: 500
  validate_every: 2000
  validation_examples: 3000
  checkpoint_every: 2000
