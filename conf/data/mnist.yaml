# @package _global_
defaults:
  - /model: mlp
  - /ood: hendrycks_mnist
  - /detectors: [msp, odin, auto]
  - /abnormality: strong
  - _self_

data:
  name: mnist
  hints: # read by the other config groups
    mean: 0.1307
    std: 0.3081
    flip: false
