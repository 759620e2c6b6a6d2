# The recipe of the shipped model `sudoku-pretrained`. See docs/tasks.md.
data:
  task: sudoku
  augment: true
  sudoku: {extra_givens: 4}
model:
  layout: tagger
  width: 128
  steps: 128
  injection: add
  absolute_positions: false
  halting_rule: confidence
  threshold: 0.999
  dtype: bfloat16
  attention:
    heads: 6
    head_dim: 16
    positions: grid
    grid: {shape: [3, 3, 3, 3]}  # The band, the row in it, the stack, and the column in it.
  feed_forward: {hidden: 192, activation: swiglu}
loss:
  extra: [correctness]
  correctness: {weight: 0.3}
optimizer:
  name: muon
  learning_rate: 5e-3
  schedule: linear
  warmup: 100
  weight_decay: 0.03
train:
  updates: 42000
  batch_tokens: 2592
  buckets: 1
  segment_steps: 4
  segments: 12
  ema: 0.999
  log_every: 500
  validate_every: 3000
  validation_examples: 1000
  checkpoint_every: 3000
