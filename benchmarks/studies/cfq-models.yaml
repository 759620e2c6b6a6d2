# Each arm has its best rate in `cfq-models-rates`. The first three have about the same MACs of
# training. The last uses a core poorly, so it has at least the UT's time.
title: CFQ, tied and untied
config: cfq-geometric
needs: [data.path]
seeds: [0, 1, 2]
settings: >-
  model.dtype=bfloat16 train.batch_tokens=1024 train.buckets=2
  train.validate_every=100000 train.checkpoint_every=100000 train.validation_examples=100
arms:
  SUT: >-
    loss.mim_weight=0.003
    model.attention.experts=4 model.attention.top_k=2 model.attention.heads=2
    model.feed_forward.experts=4 model.feed_forward.top_k=2 model.feed_forward.hidden=128
    train.updates=1750 optimizer.learning_rate=0.008
  UT: train.updates=2000 optimizer.learning_rate=0.008
  untied, equal MACs: >-
    model.tied=false model.halting=false
    train.updates=2050 optimizer.learning_rate=0.008
  untied, equal parameters: >-
    model.tied=false model.halting=false
    model.width=72 model.attention.head_dim=16 model.feed_forward.hidden=128
    train.updates=2900 optimizer.learning_rate=0.016
splits: [test]
limit: 2000
measures: [accuracy, parameters, macs_each, training_macs]
across: columns
