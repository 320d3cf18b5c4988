# Hendrycks & Gimpel's recipe for MNIST.
defaults:
  - base
  - _self_

summarise: false
clean: 42
distortions:
  noise: { count: 43, sigma: [0.9, 1.2] }
  blur: { count: 21, sigma: [4.5, 5.0] }
  rotation: { count: 22, symmetric: [0] }
red:
  schedule: steps
