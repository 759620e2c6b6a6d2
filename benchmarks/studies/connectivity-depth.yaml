title: Connectivity, trained up to 8 nodes, by the steps of a tied model
config: connectivity
arms:
  1 step: model.steps=1
  2 steps: model.steps=2
  4 steps: model.steps=4
splits: [test4, test8, test16]
across: columns
