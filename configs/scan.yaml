# A small UT for SCAN, from commands to actions. Set data.path. See docs/tasks.md.
data:
  task: scan
  tokenizer: word
  vocabulary_size: 32
model:
  width: 64
  steps: 3
  halting: false
  dropout: 0.1
  absolute_positions: false
  attention: {heads: 4, head_dim: 16, positions: rotary, rotary: {base: 100}}
  feed_forward: {hidden: 128}
optimizer:
  name: muon
  learning_rate: 4e-3
  schedule: linear
  warmup: 100
  weight_decay: 0.1
train:
  updates: 16000
  batch_tokens: 768
  buckets: 2
  log_every: 1000
  validate_every: 4000
  validation_examples: 500
decode:
  beam: 1
  max_new_tokens: 60
eval:
  checkpoint: latest  # `valid` has no long examples, so it cannot rank checkpoints for the test.
