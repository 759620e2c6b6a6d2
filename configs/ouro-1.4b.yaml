# The shape of Ouro 1.4B (Zhu et al., 2025), for eight H100s. See docs/language-models.md.
data:
  task: language
  vocabulary_size: 49152
  block_size: 4096
model:
  layout: decoder
  width: 2048
  group: 24
  steps: 4
  norm: sandwich
  norm_type: rms
  norm_epsilon: 1e-6
  bias: false
  tie_embeddings: false
  halting_bias: -2
  absolute_positions: false
  dtype: bfloat16
  remat: true
  attention: {heads: 16, head_dim: 128, positions: rotary, rotary: {base: 1e6}}
  feed_forward: {hidden: 5632, activation: swiglu}
optimizer:
  learning_rate: 3e-4
  schedule: cosine
  warmup: 2000
  beta2: 0.95
  weight_decay: 0.1
train:
  updates: 20000
  batch_tokens: 4194304
  microbatch_tokens: 4096
  buckets: 1
  validation_examples: 256
mesh:
  fsdp: 8
decode:
  temperature: 0.8
  max_new_tokens: 200
