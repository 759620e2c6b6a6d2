title: k of E experts, in both sublayers
config: logic-quick
needs: [data.path]
arms:
  1 of 4: >-
    model.attention.experts=4 model.attention.top_k=1
    model.feed_forward.experts=4 model.feed_forward.top_k=1
  2 of 4: >-
    model.attention.experts=4 model.attention.top_k=2
    model.feed_forward.experts=4 model.feed_forward.top_k=2
  3 of 4: >-
    model.attention.experts=4 model.attention.top_k=3
    model.feed_forward.experts=4 model.feed_forward.top_k=3
  4 of 4: >-
    model.attention.experts=4 model.attention.top_k=4
    model.feed_forward.experts=4 model.feed_forward.top_k=4
  2 of 2: >-
    model.attention.experts=2 model.attention.top_k=2
    model.feed_forward.experts=2 model.feed_forward.top_k=2
  2 of 8: >-
    model.attention.experts=8 model.attention.top_k=2
    model.feed_forward.experts=8 model.feed_forward.top_k=2
  2 of 16: >-
    model.attention.experts=16 model.attention.top_k=2
    model.feed_forward.experts=16 model.feed_forward.top_k=2
splits: [valid, test7, test12]
measures: [accuracy, macs_each, seconds, training_minutes]
