title: CFQ, with and without weight tying and halting
config: cfq-small
needs: [data.path]
settings: train.validation_examples=500
arms:
  cfq-small: ""
  UT without halting: model.halting=false
  Transformer: model.tied=false model.halting=false
splits: [valid, test]
measures: [accuracy, mean_depth, parameters, training_minutes]
