# @package _global_
# OpenOOD's CIFAR-100 benchmark.
defaults:
  - /model: resnet18
  - /ood: openood_cifar100
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

model:
  max_aspect_ratio: null # the benchmark crops every image

data:
  name: openood_cifar100
  path: ??? # the directory that holds benchmark_imglist and images_classic
  hints: # read by the other config groups
    mean: [0.5071, 0.4867, 0.4408]
    std: [0.2675, 0.2565, 0.2761]
    flip: true
    odin_epsilon: 0.002
