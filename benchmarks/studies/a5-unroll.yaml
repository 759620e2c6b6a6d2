title: Prefix products in A5, trained up to length 4 with 3 steps, and unrolled to 5
config: a5
settings: >-
  data.length=4 data.test_length=16 model.absolute_positions=false
  train.buckets=2 train.updates=5000 train.curriculum=1000
arms:
  untied: model.steps=3
  tied: model.tied=true model.steps=3
  tied, unrolled: model.tied=true model.steps=3
  halting: model.tied=true model.steps=3 model.halting=true model.halting_bias=-2
  halting, unrolled: model.tied=true model.steps=3 model.halting=true model.halting_bias=-2
  log steps: model.tied=true model.steps=5 model.log_steps=true
tests:
  tied, unrolled: model.steps=5
  halting, unrolled: model.steps=5
splits: [test4, test8, test16]
measures: [longest_prefix, accuracy]
across: columns
