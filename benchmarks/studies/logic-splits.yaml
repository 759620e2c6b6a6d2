# `logic`, cut to a third of its updates.
title: Systematic splits, tested on pairs with the pattern that training lacked
config: logic
needs: [data.path]
settings: train.updates=16000
arms: {A: data.split=A, B: data.split=B, C: data.split=C}
splits: [valid, test]
measures: [accuracy, training_minutes]
