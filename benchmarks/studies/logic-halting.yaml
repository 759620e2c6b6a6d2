# The SUT of logic-models, trained with 5 steps at threshold 0.999.
title: Other thresholds, and more steps than in training
config: logic-quick
needs: [data.path]
seeds: [0, 1, 2]
arms:
  threshold 0.1: ""
  threshold 0.5: ""
  threshold 0.9: ""
  as trained: ""
  threshold 1: ""
  8 steps: ""
  12 steps: ""
tests:
  threshold 0.1: model.threshold=0.1
  threshold 0.5: model.threshold=0.5
  threshold 0.9: model.threshold=0.9
  threshold 1: model.threshold=1
  8 steps: model.steps=8
  12 steps: model.steps=12
splits: [valid, test7, test12]
measures: [accuracy, mean_depth, macs_each, seconds]
