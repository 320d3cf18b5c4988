# Hendrycks & Gimpel's MNIST network and recipe.
defaults:
  - base
  - _self_

architecture: mlp
options:
  widths: [256, 256, 256]
  scaled_init: true
mean: 0
std: 1
hints: # read by the other config groups
  decoder_layer: hidden.1
recipe:
  epochs: 30
  batch_size: 128
  optimizer: adam
  lr: 0.001
  weight_decay: 1.0e-5
  decayed: hidden_weights
  schedule: steps
  drops_at: [0.6666] # a tenth of the rate after 20 of 30 epochs
