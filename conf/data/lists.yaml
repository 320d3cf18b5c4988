# @package _global_
# Image lists in OpenOOD's format.
defaults:
  - /model: timm
  - /ood: noise
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

data:
  name: lists
  path: ??? # train*.txt, with val*.txt and test*.txt beside it
  hints: # read by the other config groups
    flip: false # true, if a mirrored image keeps its class
