# WRN-28-10 with the ODIN paper's recipe.
defaults:
  - base
  - _self_

architecture: wide_resnet
options:
  depth: 28
  widen: 10
size: 32
mean: ${oc.select:data.hints.mean,null}
std: ${oc.select:data.hints.std,null}
hints: # read by the other config groups
  decoder_layer: block2
recipe:
  epochs: 200
  batch_size: 128
  optimizer: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
  schedule: steps
  drops_at: [0.5, 0.75]
  crop_padding: 4
  flip: ${data.hints.flip}
