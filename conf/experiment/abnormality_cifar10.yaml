# @package _global_
# The abnormality module on a DenseNet. With weights= or run=, the classifier is left as it is.
defaults:
  - override /data: cifar10
  - override /model: densenet
  - override /detectors: [msp, abnormality]
