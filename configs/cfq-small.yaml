# A small UT with halting for CFQ on a CPU.
extends: cfq
model:
  width: 128
  steps: 4
  dropout: 0
  halting_bias: -2
  attention: {heads: 4, head_dim: 32, window: 4}
  feed_forward: {hidden: 256}
optimizer:
  learning_rate: 4e-3
train:
  updates: 6000
  batch_tokens: 2048
