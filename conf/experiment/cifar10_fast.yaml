# @package _global_
# A useful CIFAR-10 classifier in minutes on a CPU.
defaults:
  - override /data: cifar10
  - override /model: quick_net
