# Chooses the learning rate of each arm of `tying-logic`, on shorter runs and validation data.
title: Logic at up to 6 operators, by learning rate
config: logic-quick
needs: [data.path]
settings: >-
  data.notation=compact model.steps=8 model.attention.heads=4
  loss.act_weight=0.001 loss.act_warmup=4000 train.curriculum=1000
  train.validate_every=100000 train.checkpoint_every=100000
arms:
  SUT: train.updates=2000
  UT: >-
    model.attention.experts=1 model.attention.top_k=1
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
    model.attention.heads=8
    train.updates=2000
  untied, equal MACs: >-
    model.attention.experts=1 model.attention.top_k=1
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
    model.attention.heads=8 model.tied=false model.halting=false
    train.updates=2000
  untied, equal parameters: >-
    model.attention.experts=1 model.attention.top_k=1
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=40
    model.width=32 model.attention.head_dim=8 model.tied=false model.halting=false
    train.updates=2000
levels:
  "0.002": optimizer.learning_rate=0.002
  "0.004": optimizer.learning_rate=0.004
  "0.008": optimizer.learning_rate=0.008
  "0.016": optimizer.learning_rate=0.016
limit: 3000
