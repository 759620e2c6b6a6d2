# Prefix products in the group A5, on a doubling curriculum. See docs/tasks.md.
# Set data.path to tag the states of an automaton of your own.
data:
  task: automaton
  length: 8
model:
  layout: tagger
  causal: true
  width: 128
  steps: 2
  tied: false
  halting: false
  norm: pre
  kernels: reference  # With no experts and no halting, there is nothing to skip.
  attention: {heads: 4, head_dim: 32, window: 4}
  feed_forward: {hidden: 256}
optimizer:
  name: muon
  learning_rate: 4e-3
  schedule: linear
  warmup: 50
  weight_decay: 0.1
train:
  updates: 6000
  batch_tokens: 512
  buckets: 3
  curriculum: 5000
  log_every: 500
  validate_every: 2000
