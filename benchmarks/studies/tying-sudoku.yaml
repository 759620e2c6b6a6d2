# Each arm has its best rate in `tying-sudoku-rates`. The first three have about the same MACs of
# training. The last uses a core poorly, so it has at least the UT's time.
title: Sudoku, tied and untied
config: sudoku
needs: [data.path]
seeds: [0, 1, 2]
settings: >-
  train.ema=null train.validate_every=100000 train.checkpoint_every=100000
  train.validation_examples=16
arms:
  SUT: >-
    loss.mim_weight=0.003
    model.attention.experts=4 model.attention.top_k=2 model.attention.heads=3
    model.feed_forward.experts=4 model.feed_forward.top_k=2 model.feed_forward.hidden=96
    train.updates=1750 optimizer.learning_rate=0.01
  UT: train.updates=2000 optimizer.learning_rate=0.01
  untied, equal MACs: >-
    model.tied=false model.halting=false model.steps=12 model.norm=pre model.injection=none
    loss.extra=none train.segment_steps=null train.batch_tokens=1296
    train.updates=1000 optimizer.learning_rate=0.01
  untied, equal parameters: >-
    model.tied=false model.halting=false model.steps=12 model.norm=pre model.injection=none
    loss.extra=none train.segment_steps=null train.batch_tokens=1296
    model.width=40 model.attention.heads=3 model.feed_forward.hidden=32
    train.updates=3000 optimizer.learning_rate=0.02
splits: [test]
measures: [accuracy, parameters, macs_each, training_macs]
across: columns
