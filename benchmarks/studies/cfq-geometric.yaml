title: CFQ, by the tokens of training
config: cfq-geometric
needs: [data.path]
arms:
  2M, with commas: train.updates=1000 data.cfq.commas=true
  2M: train.updates=1000
  6M: train.updates=3000
  25M: ""
  50M, tuned: train.updates=24000 train.buckets=4 optimizer.weight_decay=0.25 decode.beam=4
splits: [valid, test]
measures: [accuracy, mean_depth, training_minutes]
