title: Prefix products in A5, by the width of an untied model of 2 layers
config: a5
arms:
  width 32: model.width=32 model.attention.head_dim=8 model.feed_forward.hidden=64
  width 64: model.width=64 model.attention.head_dim=16 model.feed_forward.hidden=128
  width 128: ""
  width 256: model.width=256 model.attention.head_dim=64 model.feed_forward.hidden=512
splits: [test8]
measures: [longest_prefix, accuracy]
