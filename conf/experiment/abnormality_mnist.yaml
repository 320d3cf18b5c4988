# @package _global_
# Hendrycks & Gimpel's Table 11. Add abnormality=strong to go past it.
defaults:
  - override /data: mnist
  - override /model: mlp
  - override /detectors: [msp, abnormality]
  - override /abnormality: paper

model:
  options:
    scaled_init: false
  recipe:
    weight_decay: 0.0
