data:
  task: logic
  path: null
  split: null
  max_length: 512
  notation: prefix
  generated_pairs: 400000
  seed: 0
  generated_tests: 2000
  augment: true
  length: 16
  test_length: null
  symbols: 32
  train: null
  valid: null
  test: null
  source_lang: en
  target_lang: de
  dataset: null
  vocabulary_size: 8000
  vocabulary_pairs: 1000000
  max_train_length: 256
  max_ratio: null
  cache: null
  tfds_dir: null
  archives: null
model:
  layout: classifier
  causal: false
  width: 96
  steps: 16
  log_steps: false
  prelude: 0
  group: 1
  coda: 0
  tied: true
  halting: true
  threshold: 0.999
  halting_bias: -2.0
  norm: post
  dropout: 0.0
  absolute_positions: false
  segment_embedding: true
  attention:
    experts: 4
    top_k: 2
    sample_last: false
    heads: 4
    head_dim: 16
    window: 2
    pattern: dense
    pattern_width: 8
    pattern_seed: 0
    combine: turns
    normaliser: softmax
  feed_forward:
    experts: 4
    top_k: 2
    sample_last: false
    hidden: 128
  kernels: auto
  dtype: float32
  remat: false
loss:
  label_smoothing: 0.0
  mim_weight: 0.003
  switch_weight: 0.0
  act_weight: 0.0
  act_warmup: 0
  hint_weight: 20.0
optimizer:
  name: muon
  learning_rate: 0.004
  schedule: linear
  warmup: 100
  beta1: 0.9
  beta2: 0.98
  epsilon: 1.0e-09
  weight_decay: 0.1
  clip_norm: 1.0
train:
  updates: 13000
  seed: 0
  batch_tokens: 1024
  microbatch_tokens: null
  buckets: 3
  curriculum: 2000
  log_every: 250
  validate_every: 1000
  validation_examples: 3000
  checkpoint_every: 250
  keep_best: 1
  profile_after: null
  profile_updates: 5
decode:
  beam: 4
  length_penalty: 1.0
  length_ratio: 2.0
  length_extra: 10
eval:
  batch_tokens: 4096
  checkpoint: best
  average: 1
mesh:
  data: null
  fsdp: 1
  expert: 1
