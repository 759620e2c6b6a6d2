title: Balance losses
config: logic-quick
needs: [data.path]
arms:
  MIM: ""
  Switch: loss.mim_weight=0 loss.switch_weight=0.01
  none: loss.mim_weight=0
splits: [valid, test7, test12]
measures: [accuracy, busiest_expert]
