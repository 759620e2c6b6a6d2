# A small SUT that learns logical inference from generated data in minutes on a CPU.
# docs/tasks.md says how this recipe departs from the paper's.
data:
  task: logic
  notation: prefix
  augment: true
  generated_pairs: 200000
  generated_tests: 500
model:
  layout: classifier
  width: 64
  steps: 5
  norm: pre
  halting_bias: -2
  absolute_positions: false
  segment_embedding: true
  attention: {experts: 4, top_k: 2, heads: 2, head_dim: 16, window: 2}
  feed_forward: {experts: 4, top_k: 2, hidden: 64}
loss:
  mim_weight: 0.003
  act_weight: 0.01
  act_warmup: 3000
optimizer:
  name: muon
  learning_rate: 6e-3
  schedule: linear
  warmup: 100
  weight_decay: 0.1
train:
  updates: 3000
  batch_tokens: 768
  buckets: 2
  curriculum: 2000
  log_every: 250
  validate_every: 500
  validation_examples: 1000
  checkpoint_every: 500
