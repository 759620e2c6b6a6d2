# A small decoder-only SUT for a text file of your own. See docs/data.md.
data:
  task: language
  vocabulary_size: 2000
model:
  layout: decoder
  width: 128
  steps: 4
  norm: pre
  halting_bias: -2
  absolute_positions: false
  attention: {experts: 4, top_k: 2, heads: 2, head_dim: 32, window: 8}
  feed_forward: {experts: 8, top_k: 2, hidden: 128}
optimizer:
  name: muon
  learning_rate: 4e-3
  schedule: linear
  warmup: 50
  weight_decay: 0.1
train:
  updates: 1000
  batch_tokens: 1024
  buckets: 2
  validate_every: 500
  checkpoint_every: 250
