# @package _global_
# Hendrycks & Gimpel's Tables 1 and 2 on CIFAR-100.
defaults:
  - override /data: cifar100
  - override /model: wrn_40_4
  - override /ood: hendrycks_cifar
  - override /detectors: [msp]
