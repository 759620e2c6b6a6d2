title: Copying with sparse attention, bidirectional
config: copy
arms:
  dense: ""
  strided: model.attention.pattern=strided
  fixed: model.attention.pattern=fixed
  star: model.attention.pattern=star
  random: model.attention.pattern=random
levels: {1 step: model.steps=1, 2 steps: model.steps=2, 4 steps: model.steps=4}
splits: [test15]
across: columns
