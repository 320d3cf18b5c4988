# @package _global_
# ODIN's Table 2 on CIFAR-100: DenseNet-BC-100, the authors' archives, and the paper's T and ε.
defaults:
  - override /data: cifar100
  - override /model: densenet
  - override /ood: odin
  - override /detectors: [msp, odin]
