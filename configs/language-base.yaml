# A tied, dense language model of running text, for an accelerator. See docs/gpu.md.
data:
  task: language
  vocabulary_size: 32768
  block_size: 2048
model:
  layout: decoder
  width: 768
  steps: 12
  norm: pre
  halting_bias: -3
  absolute_positions: false
  dtype: bfloat16
  attention: {heads: 12, head_dim: 64, positions: rotary}
  feed_forward: {hidden: 3072}
optimizer:
  learning_rate: 6e-4
  schedule: cosine
  warmup: 1000
  weight_decay: 0.1
train:
  updates: 20000
  batch_tokens: 32768
  buckets: 1
  validation_examples: 256
decode:
  temperature: 0.8
  max_new_tokens: 200
