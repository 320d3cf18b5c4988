scale:
  _target_: oodlab.detectors.SCALE
  percentile: 85
