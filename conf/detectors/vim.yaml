vim:
  _target_: oodlab.detectors.ViM
  share: 0.5
