# A small SUT that gives a label to each word of a text. See docs/data.md.
data:
  task: tagging
  tokenizer: word
  vocabulary_size: 20000
  valid_fraction: 0.1
  max_length: 2048
  max_train_length: 2048
model:
  layout: tagger
  width: 64
  steps: 3
  norm: pre
  dropout: 0.1
  halting_bias: -2
  absolute_positions: false
  attention: {heads: 4, head_dim: 16, window: 8}
  feed_forward: {experts: 4, top_k: 2, hidden: 64}
optimizer:
  name: muon
  learning_rate: 4e-3
  schedule: linear
  warmup: 100
  weight_decay: 0.1
train:
  updates: 1000
  batch_tokens: 2048
  buckets: 3
  validate_every: 200
  validation_examples: 2000
  checkpoint_every: 200
