# @package _global_
# OpenOOD's CIFAR-10 benchmark.
defaults:
  - /model: resnet18
  - /ood: openood_cifar10
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

model:
  max_aspect_ratio: null # the benchmark crops every image

data:
  name: openood_cifar10
  path: ??? # the directory that holds benchmark_imglist and images_classic
  hints: # read by the other config groups
    mean: [0.4914, 0.4822, 0.4465]
    std: [0.2470, 0.2435, 0.2616]
    flip: true
