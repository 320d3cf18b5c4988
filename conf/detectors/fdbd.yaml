fdbd:
  _target_: oodlab.detectors.FDBD
