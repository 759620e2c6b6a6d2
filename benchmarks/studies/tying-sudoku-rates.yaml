# Chooses the learning rate of each arm of `tying-sudoku`, on shorter runs and validation data.
title: Sudoku, by learning rate
config: sudoku
needs: [data.path]
settings: >-
  train.ema=null train.validate_every=100000 train.checkpoint_every=100000
  train.validation_examples=16
arms:
  SUT: >-
    loss.mim_weight=0.003
    model.attention.experts=4 model.attention.top_k=2 model.attention.heads=3
    model.feed_forward.experts=4 model.feed_forward.top_k=2 model.feed_forward.hidden=96
    train.updates=450
  UT: train.updates=500
  untied, equal MACs: >-
    model.tied=false model.halting=false model.steps=12 model.norm=pre model.injection=none
    loss.extra=none train.segment_steps=null train.batch_tokens=1296
    train.updates=250
  untied, equal parameters: >-
    model.tied=false model.halting=false model.steps=12 model.norm=pre model.injection=none
    loss.extra=none train.segment_steps=null train.batch_tokens=1296
    model.width=40 model.attention.heads=3 model.feed_forward.hidden=32
    train.updates=500
levels:
  "0.005": optimizer.learning_rate=0.005
  "0.01": optimizer.learning_rate=0.01
  "0.02": optimizer.learning_rate=0.02
limit: 100
measures: [token_accuracy]
