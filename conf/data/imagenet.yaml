# @package _global_
# A pretrained model on your copy of ImageNet. Name OOD images with 'ood.test=[FOLDER]'.
defaults:
  - /model: timm
  - /ood: noise
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

model:
  max_aspect_ratio: null # the benchmark crops every image

data:
  name: folder
  path: ??? # holds train and val, each with one directory per WordNet ID
  split_seed: 0
  trained_elsewhere: true # so that no training image is ever held out
  detect_near_duplicates: false # keeps the official val images, and the training files undecoded
  hints: # read by the other config groups
    flip: true
