gen:
  _target_: oodlab.detectors.GEN
  gamma: 0.1
  top: 100
