# @package _global_
defaults:
  - /model: mlp
  - /ood: demo
  - /detectors: [msp, odin, auto]
  - /abnormality: strong
  - _self_

data:
  name: digits
  split_seed: 0 # draws the splits, which `seed` does not change
  hints: # read by the other config groups
    mean: 0.305
    std: 0.376
    flip: false
