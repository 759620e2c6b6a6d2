# Small enough to learn the toy language of `support.number_pairs` in a test.
data: {task: translation, vocabulary_size: 400}
model:
  width: 32
  steps: 2
  norm: pre
  halting_bias: -1
  attention: {heads: 4, head_dim: 8}
  feed_forward: {hidden: 32}
optimizer: {learning_rate: 1e-2, warmup: 20, schedule: linear}
train: {updates: 400, batch_tokens: 256, buckets: 1, validate_every: 25, keep_best: 2}
decode: {beam: 2}
eval: {batch_tokens: 1024}
