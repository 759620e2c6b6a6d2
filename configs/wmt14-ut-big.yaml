# A larger dense UT with halting. The sizes are inferred from the paper's parameters and MACs.
extends: wmt14-ut-base
model:
  width: 1408
  attention: {heads: 22}
  feed_forward: {hidden: 4480}
