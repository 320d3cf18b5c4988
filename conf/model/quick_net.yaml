# Six wide convolutions on whitened patches, with a recipe of a few epochs.
defaults:
  - base
  - _self_

architecture: quick_net
options:
  widths: [64, 256, 256]
size: 32
mean: ${oc.select:data.hints.mean,null}
std: ${oc.select:data.hints.std,null}
hints: # read by the other config groups
  decoder_layer: stages.1
recipe:
  epochs: 7
  batch_size: 500
  optimizer: muon
  muon_lr: 0.12 # of the filters
  muon_norm_lr: 60 # of batch norm
  lr: 0.012 # of the rest
  momentum: 0.7
  weight_decay: 0.16
  schedule: linear
  label_smoothing: 0.2
  crop_padding: 2
  crop_border: edge
  flip: ${data.hints.flip}
  alternate_flips: true
