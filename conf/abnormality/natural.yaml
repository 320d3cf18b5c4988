# For photographs. Chosen on CIFAR-10 against Places and CIFAR-100's training images.
defaults:
  - base
  - _self_

dropout: 0.6
least_steps: 200
distortions:
  noise: { count: 6, sigma: [0.05, 0.5], clip: true }
  blur: { count: 6, sigma: [1.0, 4.0] }
  inversion: { count: 6 }
  rotation: { count: 13 }
  upside_down: { count: 13 }
  shuffled_patches: { count: 20, grids: [2, 3, 4] }
decoder:
  epochs: 1
red:
  epochs: 2
