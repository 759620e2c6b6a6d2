# The smallest config that still has every moving part of a run.
data: {generated_pairs: 1000, notation: prefix, augment: true}
model:
  layout: classifier
  width: 16
  steps: 3
  norm: pre
  dropout: 0.1
  segment_embedding: true
  attention: {heads: 2, head_dim: 8, window: 2}
  feed_forward: {experts: 4, top_k: 2, hidden: 16}
optimizer: {learning_rate: 5e-3, warmup: 5}
train:
  updates: 40
  batch_tokens: 256
  buckets: 1
  curriculum: 8
  log_every: 4
  validate_every: 20
  checkpoint_every: 10
eval: {batch_tokens: 512}
