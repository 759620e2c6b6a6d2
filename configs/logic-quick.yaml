# A small SUT that learns logical inference from generated data in minutes on a CPU.
# docs/logic.md says how this recipe departs from the paper's, and why.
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
  attention: {experts: 4, top_k: 2, heads: 2, head_dim: 16, window: 4}
  feed_forward: {experts: 4, top_k: 2, hidden: 64}
optimizer:
  name: muon
  learning_rate: 8e-3
  schedule: linear
  warmup: 100
train:
  updates: 2000
  batch_tokens: 768
  buckets: 2
  curriculum: 1000
  log_every: 100
  validate_every: 500
  validation_examples: 1000
  checkpoint_every: 250
