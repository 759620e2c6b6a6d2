title: Prefix products in A5, by the depth of an untied model of width 128
config: a5
arms:
  1 layer: model.steps=1
  2 layers: model.steps=2
  3 layers: model.steps=3
  4 layers: model.steps=4
splits: [test8]
measures: [longest_prefix, accuracy]
