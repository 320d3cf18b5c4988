# For digits. Chosen on the validation sets of hendrycks_mnist.
defaults:
  - base
  - _self_

dropout: 0.1
distortions:
  noise: { count: 3, sigma: [0.2, 1.2] }
  blur: { count: 4, sigma: [1.5, 5.0] }
  inversion: { count: 1 }
  contrast: { count: 6, factor: [0.2, 0.6] }
  rotation: { count: 14, symmetric: [0] }
  mirror: { count: 10, symmetric: [0, 1, 8] }
  upside_down: { count: 6, symmetric: [0, 1, 3, 8] }
  elastic: { count: 14, strength: [0.12, 0.3] }
  shuffled_patches: { count: 6, grids: [2, 3, 4] }
  splice: { count: 6 }
  overlay: { count: 2 }
red:
  epochs: 10
