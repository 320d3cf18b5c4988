# @package _global_
# OpenOOD's ImageNet-200 benchmark.
defaults:
  - /model: timm
  - /ood: openood_imagenet200
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

model:
  max_aspect_ratio: null # the benchmark crops every image

data:
  name: openood_imagenet200
  path: ??? # the directory that holds benchmark_imglist, images_classic and images_largescale
  hints: # read by the other config groups
    flip: true
