# The paper's SUT base on WMT'14 English-German.
data:
  task: translation
  dataset: wmt14_translate/de-en
  vocabulary_size: 37000
  max_ratio: 2.5
model:
  width: 512
  steps: 6
  norm: post
  dropout: 0.2
  dtype: bfloat16
  attention: {experts: 24, top_k: 4, heads: 4, head_dim: 64, window: 63}
  feed_forward: {experts: 24, top_k: 4, hidden: 512}
loss:
  label_smoothing: 0.1
optimizer:
  learning_rate: 7e-4
  schedule: inverse-sqrt
  warmup: 4000
train:
  updates: 100000
  batch_tokens: 262144
  microbatch_tokens: 8192  # The paper has this many on each of 32 GPUs.
  buckets: 5
  keep_best: 5
decode:
  beam: 8
  length_penalty: 0.4
eval:
  average: 5
