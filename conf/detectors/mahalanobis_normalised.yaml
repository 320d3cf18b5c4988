mahalanobis_normalised:
  _target_: oodlab.detectors.Mahalanobis
  normalised: true
