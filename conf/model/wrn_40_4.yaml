# WRN-40-4 with Hendrycks & Gimpel's recipe, and the standard pre-activation block in place of theirs.
defaults:
  - base
  - _self_

architecture: wide_resnet
options:
  depth: 40
  widen: 4
size: 32
mean: ${oc.select:data.hints.mean,null}
std: ${oc.select:data.hints.std,null}
hints: # read by the other config groups
  decoder_layer: block2
recipe:
  epochs: 100
  batch_size: 128
  optimizer: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: false
  weight_decay: 5.0e-4
  schedule: cosine
  crop_padding: 4
  flip: ${data.hints.flip}
