entropy:
  _target_: oodlab.detectors.Entropy
