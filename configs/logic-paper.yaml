# Logical inference as the paper poses it: `lhs <sep> rhs` translated to one label token.
# The steps, experts and window are the paper's. It gives no width or optimiser for this task.
data:
  task: logic
model:
  layout: encoder-decoder
  width: 128
  steps: 12
  norm: pre
  halting_bias: -3
  absolute_positions: false
  attention: {experts: 12, top_k: 4, heads: 2, head_dim: 32, window: 1}
  feed_forward: {experts: 12, top_k: 4, hidden: 128}
loss:
  mim_weight: 0.003
  act_warmup: 3000
optimizer:
  name: muon
  learning_rate: 3e-3
  schedule: linear
  warmup: 200
  weight_decay: 0.1
train:
  updates: 3000
  batch_tokens: 1024
  buckets: 3
  curriculum: 2000
  log_every: 50
  validate_every: 500
  validation_examples: 1000
  checkpoint_every: 500
