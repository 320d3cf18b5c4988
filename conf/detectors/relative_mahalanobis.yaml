relative_mahalanobis:
  _target_: oodlab.detectors.RelativeMahalanobis
  normalised: false
