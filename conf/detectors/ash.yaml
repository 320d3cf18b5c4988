ash:
  _target_: oodlab.detectors.ASH
  percentile: 90
