# A small UT for table lookup, trained on 1 to 5 functions and validated on 6 to 8.
# See docs/tasks.md.
data:
  task: lookup
  symbols: 8
  length: 5
  test_length: 10
  generated_pairs: 50000
  lookup: {functions: 9, valid_length: 8}
model:
  layout: classifier
  width: 64
  steps: 16
  dropout: 0.1
  halting: false
  absolute_positions: false
  gate: copy-gate
  attention: {heads: 1, head_dim: 32, positions: geometric}
  feed_forward: {hidden: 128}
optimizer:
  name: muon
  learning_rate: 8e-3
  schedule: linear
  warmup: 50
  weight_decay: 0.1
train:
  updates: 2500
  batch_tokens: 448
  buckets: 1
  curriculum: 500
  depth: uniform
  uniform: {least: 8, most: 16}
  log_every: 250
  validate_every: 500
