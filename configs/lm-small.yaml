# A small looped language model for a corpus, which learns to halt. See docs/language-models.md.
data:
  task: language
  vocabulary_size: 4096
  block_size: 256
  valid_fraction: 0.01
model:
  layout: decoder
  width: 128
  prelude: 1
  steps: 4
  norm: pre
  norm_type: rms
  bias: false
  threshold: 0.9
  halting_bias: -1
  absolute_positions: false
  attention: {heads: 4, head_dim: 32, positions: rotary}
  feed_forward: {experts: 16, top_k: 2, hidden: 128, activation: swiglu, router: sigmoid}
loss:
  balance: bias
  bias_rate: 0.02
  act_target: 2.4
  act_weight: 0.2
optimizer:
  name: muon
  learning_rate: 1.2e-2
  schedule: linear
  warmup: 50
  weight_decay: 0.1
train:
  updates: 2000
  batch_tokens: 4096
  buckets: 1
  validate_every: 250
  validation_examples: 128
  checkpoint_every: 250
decode:
  temperature: 0.8
  max_new_tokens: 200
