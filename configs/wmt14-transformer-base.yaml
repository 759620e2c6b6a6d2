# The untied Transformer base, trained as SUT base is. Window 0 leaves only absolute positions.
extends: wmt14-base
model:
  tied: false
  halting: false
  dropout: 0.1
  attention: {experts: 1, top_k: 1, heads: 8, window: 0}
  feed_forward: {experts: 1, top_k: 1, hidden: 2048}
