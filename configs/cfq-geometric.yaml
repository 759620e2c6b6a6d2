# cfq-small with geometric attention and dropout, trained for longer. docs/results.md gives its scores.
extends: cfq-small
model:
  dropout: 0.1
  dtype: bfloat16
  attention: {positions: geometric}
train:
  updates: 12000
  validate_every: 1000
  validation_examples: 1000
