# The paper's SUT big: twice the experts of SUT base, for the same work on each token.
extends: wmt14-base
model:
  attention: {experts: 48, sample_last: true}
  feed_forward: {experts: 48}
