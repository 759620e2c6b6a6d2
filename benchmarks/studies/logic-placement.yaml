title: Where the experts are
config: logic-quick
needs: [data.path]
arms:
  both: ""
  attention only: >-
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
  feed-forward only: >-
    model.attention.experts=1 model.attention.top_k=1 model.attention.heads=4
  neither: >-
    model.attention.experts=1 model.attention.top_k=1 model.attention.heads=4
    model.feed_forward.experts=1 model.feed_forward.top_k=1 model.feed_forward.hidden=128
splits: [valid, test7, test12]
measures: [accuracy, macs_each]
