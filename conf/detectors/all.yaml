# Every native detector that needs no training.
defaults:
  - msp
  - odin
  - max_logit
  - energy
  - entropy
  - gen
  - mahalanobis
  - mahalanobis_normalised
  - relative_mahalanobis
  - knn
  - nnguide
  - vim
  - react
  - ash
  - scale
  - fdbd
  - nci
  - auto
