# ResNet-18 for 32 pixels, with the usual CIFAR recipe.
defaults:
  - base
  - _self_

architecture: resnet18
size: 32
mean: ${oc.select:data.hints.mean,null}
std: ${oc.select:data.hints.std,null}
hints: # read by the other config groups
  decoder_layer: layer3
recipe:
  epochs: 100
  batch_size: 128
  optimizer: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
  schedule: cosine
  crop_padding: 4
  flip: ${data.hints.flip}
