title: Systematic splits, tested on pairs with the pattern that training lacked
config: logic-quick
needs: [data.path]
arms: {A: data.split=A, B: data.split=B, C: data.split=C}
splits: [valid, test]
