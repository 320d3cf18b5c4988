# @package _global_
defaults:
  - /model: densenet
  - /ood: standard
  - /detectors: [msp, odin, auto]
  - /abnormality: natural
  - _self_

data:
  name: cifar10
  hints: # read by the other config groups
    mean: [0.49137255, 0.48235294, 0.44666667] # (125.3, 123.0, 113.9) / 255, on both CIFARs
    std: [0.24705882, 0.24352941, 0.26156863] # (63.0, 62.1, 66.7) / 255
    flip: true
    other_cifar: cifar100
