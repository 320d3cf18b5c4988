# DenseNet-BC-100 with the ODIN paper's recipe.
defaults:
  - base
  - _self_

architecture: densenet
options:
  depth: 100
  growth: 12
size: 32
mean: ${oc.select:data.hints.mean,null}
std: ${oc.select:data.hints.std,null}
hints: # read by the other config groups
  decoder_layer: trans2
recipe:
  epochs: 300
  batch_size: 64
  optimizer: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 1.0e-4
  schedule: steps
  drops_at: [0.5, 0.75]
  crop_padding: 4
  flip: ${data.hints.flip}
