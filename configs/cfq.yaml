# The paper's UT with halting on CFQ. Choose the split with data.split=mcd1, mcd2 or mcd3.
# The attention and feed-forward sizes are the paper's. It gives no width, steps or optimiser.
data:
  task: cfq
  vocabulary_size: 512
  cfq: {commas: false}
model:
  width: 512
  steps: 8
  norm: pre
  dropout: 0.1
  halting_bias: -3
  absolute_positions: false
  attention: {heads: 8, head_dim: 64, window: 1}
  feed_forward: {hidden: 1024}
optimizer:
  name: muon
  learning_rate: 2e-3
  schedule: linear
  warmup: 200
  weight_decay: 0.1
train:
  updates: 10000
  batch_tokens: 8192
  buckets: 2
  validate_every: 500
  validation_examples: 2000
  checkpoint_every: 500
decode:
  beam: 1
  length_ratio: 4
  length_extra: 20
