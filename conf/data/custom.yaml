# @package _global_
# Your own LightningDataModule, or a function that returns one. See docs/lightning.md.
defaults:
  - /model: custom
  - /ood: noise
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

data:
  name: custom
  target: ??? # package.module.Name
  options: {} # its arguments: +data.options.NAME=VALUE
  mean: null # the normalization that its batches already have, for pixels that run from 0 to 1
  std: null
  split_seed: 0 # divides its validation split into validation and calibration
  hints: # read by the other config groups
    flip: false
