# A small SUT for a table of inputs and targets, scored by exact match. See docs/data.md.
data:
  task: seq2seq
  tokenizer: bpe
  vocabulary_size: 1000
  valid_fraction: 0.1
  max_length: 2048
  max_train_length: 8192
model:
  width: 64
  steps: 3
  norm: pre
  halting_bias: -2
  attention: {heads: 4, head_dim: 16, window: 16}
  feed_forward: {experts: 4, top_k: 2, hidden: 128}
optimizer:
  name: muon
  learning_rate: 8e-3
  schedule: linear
  warmup: 100
  weight_decay: 0.1
train:
  updates: 1000
  batch_tokens: 2048
  buckets: 2
  validate_every: 250
  validation_examples: 2000
  checkpoint_every: 250
decode:
  beam: 2
  length_ratio: 4
  length_extra: 100
