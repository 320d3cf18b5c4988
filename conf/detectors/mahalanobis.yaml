mahalanobis:
  _target_: oodlab.detectors.Mahalanobis
  normalised: false
