react:
  _target_: oodlab.detectors.ReAct
  percentile: 90
