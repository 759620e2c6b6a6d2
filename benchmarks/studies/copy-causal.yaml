title: Copying with sparse attention, causal
config: copy
settings: model.causal=true
arms:
  dense: ""
  strided: model.attention.pattern=strided
  fixed: model.attention.pattern=fixed
  star: model.attention.pattern=star
  random: model.attention.pattern=random
levels: {1 step: model.steps=1, 2 steps: model.steps=2, 4 steps: model.steps=4}
splits: [test15]
across: columns
