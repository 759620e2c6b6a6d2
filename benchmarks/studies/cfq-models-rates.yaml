# Chooses the learning rate of each arm of `cfq-models`, on shorter runs and validation data.
title: CFQ, by learning rate
config: cfq-geometric
needs: [data.path]
settings: >-
  model.dtype=bfloat16 train.batch_tokens=1024 train.buckets=2
  train.validate_every=100000 train.checkpoint_every=100000 train.validation_examples=100
arms:
  SUT: >-
    loss.mim_weight=0.003
    model.attention.experts=4 model.attention.top_k=2 model.attention.heads=2
    model.feed_forward.experts=4 model.feed_forward.top_k=2 model.feed_forward.hidden=128
    train.updates=600
  UT: train.updates=600
  untied, equal MACs: >-
    model.tied=false model.halting=false
    train.updates=600
  untied, equal parameters: >-
    model.tied=false model.halting=false
    model.width=72 model.attention.head_dim=16 model.feed_forward.hidden=128
    train.updates=600
levels:
  "0.002": optimizer.learning_rate=0.002
  "0.004": optimizer.learning_rate=0.004
  "0.008": optimizer.learning_rate=0.008
  "0.016": optimizer.learning_rate=0.016
limit: 1000
