# A small language model of running text, by character. See docs/data.md.
data:
  task: language
  tokenizer: char
  block_size: 64
  valid_fraction: 0.1
model:
  layout: decoder
  width: 128
  steps: 3
  norm: pre
  halting_bias: -2
  absolute_positions: false
  attention: {heads: 4, head_dim: 32, window: 8}
  feed_forward: {experts: 8, top_k: 2, hidden: 128}
optimizer:
  name: muon
  learning_rate: 6e-3
  schedule: linear
  warmup: 100
  weight_decay: 0.1
train:
  updates: 1000
  batch_tokens: 1024
  buckets: 1
  validate_every: 500
  validation_examples: 256
  checkpoint_every: 500
decode:
  temperature: 0.8
  max_new_tokens: 200
