# Whether a path joins two nodes of a graph, on a doubling curriculum. See docs/tasks.md.
data:
  task: connectivity
  length: 8
  test_length: 16
  symbols: 16
  generated_pairs: 200000
model:
  layout: classifier
  width: 64
  steps: 4
  halting: false
  norm: pre
  kernels: reference  # With no experts and no halting, there is nothing to skip.
  absolute_positions: false
  attention: {heads: 4, head_dim: 16, window: 2}
  feed_forward: {hidden: 128}
optimizer:
  name: muon
  learning_rate: 6e-3
  schedule: linear
  warmup: 50
  weight_decay: 0.1
train:
  updates: 2000
  batch_tokens: 768
  buckets: 2
  curriculum: 2000
  log_every: 200
  validate_every: 1000
