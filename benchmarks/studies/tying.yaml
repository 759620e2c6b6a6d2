# Each arm has its best rate in `tying-rates`. The first three have about the same MACs of
# training. The last uses a core poorly, so it has at least the UT's time.
title: Table lookup past 5 functions, tied and untied
config: lookup
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
arms:
  SUT: >-
    model.halting=true model.halting_bias=-4 loss.act_warmup=2500 loss.mim_weight=0.003
    model.attention.experts=4 model.attention.top_k=2
    model.feed_forward.experts=4 model.feed_forward.top_k=2 model.feed_forward.hidden=64
    train.updates=1850 optimizer.learning_rate=0.008
  UT: train.updates=2500 optimizer.learning_rate=0.008
  untied, equal MACs: >-
    model.tied=false train.depth=fixed model.layer_dropout=0.25
    train.updates=2500 optimizer.learning_rate=0.008
  untied, equal parameters: >-
    model.tied=false train.depth=fixed model.layer_dropout=0.25
    model.width=16 model.attention.head_dim=12 model.feed_forward.hidden=22
    train.updates=2500 optimizer.learning_rate=0.016
splits: [test5, valid, test9, test10]
measures: [accuracy, parameters, macs_each, training_macs]
across: columns
