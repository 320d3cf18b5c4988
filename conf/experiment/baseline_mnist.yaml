# @package _global_
# Hendrycks & Gimpel's Tables 1 and 2 on MNIST.
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /detectors: [msp]
