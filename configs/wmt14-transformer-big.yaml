# The untied Transformer big, trained as SUT base is.
extends: wmt14-transformer-base
model:
  width: 1024
  dropout: 0.3
  attention: {heads: 16}
  feed_forward: {hidden: 4096}
