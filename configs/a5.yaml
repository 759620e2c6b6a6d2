# Prefix products in the group A5, on a doubling curriculum. See docs/depth.md.
# Set data.path to tag the states of an automaton of your own.
data:
  task: automaton
  length: 8
  test_length: 32
model:
  layout: tagger
  causal: true
  width: 128
  steps: 3
  halting: false
  norm: pre
  absolute_positions: false
  attention: {heads: 4, head_dim: 32, window: 8}
  feed_forward: {hidden: 256}
optimizer:
  name: muon
  learning_rate: 6e-3
  schedule: linear
  warmup: 50
  weight_decay: 0.1
train:
  updates: 2000
  batch_tokens: 512
  buckets: 3
  curriculum: 1200
  log_every: 200
  validate_every: 1000
