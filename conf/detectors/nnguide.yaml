nnguide:
  _target_: oodlab.detectors.NNGuide
  k: null # null is 10, or a tenth of a class if that is less
  bank_size: 50000
