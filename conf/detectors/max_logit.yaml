max_logit:
  _target_: oodlab.detectors.MaxLogit
