# Each arm has its best rate in `tying-logic-rates`. The first three have about the same MACs of
# training. The last uses a core poorly, so it has at least the UT's time.
title: Logic from the published pairs and labels, tied and untied
config: logic-quick
needs: [data.path]
seeds: [0, 1, 2]
settings: >-
  data.notation=compact model.steps=8 model.attention.heads=4
  loss.act_weight=0.001 loss.act_warmup=4000 train.curriculum=1000
  train.validate_every=100000 train.checkpoint_every=100000
arms:
  SUT: train.updates=4000 optimizer.learning_rate=0.004
  UT: >-
    model.attention.experts=1 model.attention.top_k=1
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
    model.attention.heads=8
    train.updates=4000 optimizer.learning_rate=0.008
  untied, equal MACs: >-
    model.attention.experts=1 model.attention.top_k=1
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
    model.attention.heads=8 model.tied=false model.halting=false
    train.updates=4300 optimizer.learning_rate=0.004
  untied, equal parameters: >-
    model.attention.experts=1 model.attention.top_k=1
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=40
    model.width=32 model.attention.head_dim=8 model.tied=false model.halting=false
    train.updates=9000 optimizer.learning_rate=0.008
splits: [valid, test7, test9, test12]
limit: 3000
measures: [accuracy, parameters, macs_each, training_macs]
across: columns
