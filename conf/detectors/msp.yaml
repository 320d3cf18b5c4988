msp:
  _target_: oodlab.detectors.MaxSoftmax
