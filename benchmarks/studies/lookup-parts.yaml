title: Table lookup without dropout, with one part taken away or added
config: lookup
settings: model.dropout=0 model.steps=14 train.uniform.least=6 train.uniform.most=12
arms:
  as it is: ""
  as it is, 48 steps: ""
  no copy gate: model.gate=none
  relative positions: model.attention.positions=relative
  fixed depth: train.depth=fixed model.steps=12
  fixed depth, 48 steps: train.depth=fixed model.steps=12
  step embedding: model.step_embedding=sinusoidal
  input injection: model.injection=add
  injection, 6 steps of backpropagation: model.injection=add train.backprop_steps=6
tests:
  as it is, 48 steps: model.steps=48
  fixed depth, 48 steps: model.steps=48
splits: [test5, valid, test10]
