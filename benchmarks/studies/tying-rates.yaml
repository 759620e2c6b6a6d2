# Chooses the learning rate of each arm of `tying`, on shorter runs and validation data.
title: Table lookup at 6 to 8 functions, by learning rate
config: lookup
settings: train.curriculum=250 train.validate_every=100000
arms:
  SUT: >-
    model.halting=true model.halting_bias=-4 loss.act_warmup=2500 loss.mim_weight=0.003
    model.attention.experts=4 model.attention.top_k=2
    model.feed_forward.experts=4 model.feed_forward.top_k=2 model.feed_forward.hidden=64
    train.updates=1000
  UT: train.updates=1500
  untied, equal MACs: >-
    model.tied=false train.depth=fixed model.layer_dropout=0.25
    train.updates=1000
  untied, equal parameters: >-
    model.tied=false train.depth=fixed model.layer_dropout=0.25
    model.width=16 model.attention.head_dim=12 model.feed_forward.hidden=22
    train.updates=2000
levels:
  "0.004": optimizer.learning_rate=0.004
  "0.008": optimizer.learning_rate=0.008
  "0.016": optimizer.learning_rate=0.016
