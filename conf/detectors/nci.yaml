nci:
  _target_: oodlab.detectors.NCI
  alpha: 0.001
