# The second stage of the best recipe from labels alone.
# It needs train.init_from, and docs/tasks.md gives the commands of both stages.
extends: logic
model:
  dropout: 0.05
loss:
  act_weight: 0.0015
  act_warmup: 0
optimizer:
  schedule: linear
train:
  updates: 26000
  curriculum: 0
  seed: 1
