knn:
  _target_: oodlab.detectors.KNN
  k: null # null is 50, or a tenth of a class if that is less
  bank_size: 50000
