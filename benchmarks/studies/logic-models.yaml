# The dense models have as many heads and hidden units as a token of the SUT uses.
title: Weight tying and halting, by operator count
config: logic-quick
needs: [data.path]
seeds: [0, 1, 2]
arms:
  SUT: ""
  UT: >-
    model.attention.experts=1 model.attention.top_k=1 model.attention.heads=4
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
  UT without halting: >-
    model.attention.experts=1 model.attention.top_k=1 model.attention.heads=4
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
    model.halting=false
  Transformer: >-
    model.attention.experts=1 model.attention.top_k=1 model.attention.heads=4
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
    model.halting=false model.tied=false
splits: [valid, test7, test8, test9, test10, test11, test12]
measures: [accuracy, mean_depth, parameters, training_minutes]
across: columns
