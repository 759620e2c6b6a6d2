# A dense UT with halting. The sizes are inferred from the paper's parameters and MACs.
extends: wmt14-base
model:
  width: 1024
  attention: {experts: 1, top_k: 1, heads: 16}
  feed_forward: {experts: 1, top_k: 1, hidden: 3072}
