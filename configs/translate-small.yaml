# A SUT for a few tens of thousands of short sentence pairs, such as Multi30k, on a CPU.
# Give data.train, data.valid and, for test scores, data.test.
data:
  task: translation
  vocabulary_size: 4000
  max_train_length: 48
  max_ratio: 2.5
model:
  width: 128
  steps: 3
  norm: pre
  dropout: 0.1
  halting_bias: -2
  attention: {experts: 4, top_k: 2, heads: 2, head_dim: 32, window: 8}
  feed_forward: {experts: 8, top_k: 2, hidden: 128}
loss:
  label_smoothing: 0.1
optimizer:
  name: muon
  learning_rate: 5e-3
  schedule: linear
  warmup: 200
  weight_decay: 0.1
train:
  updates: 3200
  batch_tokens: 2048
  buckets: 3
  validate_every: 400
  checkpoint_every: 200
