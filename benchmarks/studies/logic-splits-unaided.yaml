# `logic-unaided` on the published pairs.
title: Systematic splits with crossed pairs, tested on the pattern that training lacked
config: logic-unaided
needs: [data.path]
settings: model.dtype=bfloat16
arms: {A: data.split=A, B: data.split=B, C: data.split=C}
splits: [valid, test]
measures: [accuracy, training_minutes]
