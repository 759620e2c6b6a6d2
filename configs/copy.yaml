# The copy task, for comparing attention patterns. See docs/tasks.md.
data:
  task: copy
  length: 15
  symbols: 16
  generated_pairs: 50000
model:
  layout: tagger
  width: 64
  steps: 4
  halting: false
  norm: pre
  kernels: reference  # With no experts and no halting, there is nothing to skip.
  attention: {heads: 4, head_dim: 16, window: 0, pattern_width: 4}
  feed_forward: {hidden: 64}
optimizer:
  name: muon
  learning_rate: 1e-2
  schedule: linear
  warmup: 20
train:
  updates: 500
  batch_tokens: 1024
  buckets: 1
  log_every: 100
  validate_every: 500
