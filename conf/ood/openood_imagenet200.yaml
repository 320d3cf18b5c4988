# OpenOOD v1.5's sets for ImageNet-200.
defaults:
  - openood_imagenet
  - _self_

name: openood_imagenet200
hints:
  lists: ${ood.hints.root}/benchmark_imglist/imagenet200
