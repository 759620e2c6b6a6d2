# Logical inference with the paper's settings: `lhs <sep> rhs` translated to one label token.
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
