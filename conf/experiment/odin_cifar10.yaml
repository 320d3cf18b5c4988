# @package _global_
# ODIN's Table 2 on CIFAR-10: DenseNet-BC-100, the authors' archives, and the paper's T and ε.
defaults:
  - override /data: cifar10
  - override /model: densenet
  - override /ood: odin
  - override /detectors: [msp, odin]
