# @package _global_
defaults:
  - /model: dinov2
  - /ood: noise
  - /detectors: [msp, odin, auto] # model.cross_fit omits odin
  - /abnormality: natural
  - _self_

# Its other keys are in common.yaml, so that they can be given with run=.
data:
  name: folder
  split_seed: 0 # draws the splits, which `seed` does not change
  hints: # read by the other config groups
    flip: false # true, if a mirrored image keeps its class
