# Your own nn.Module or LightningModule: model.target=package.module.Name, called with +model.options.NAME=VALUE.
defaults:
  - base
  - _self_

architecture: custom
target: null
recipe:
  epochs: 30
  batch_size: 32
  optimizer: adamw
  lr: 0.001
  weight_decay: 0.01
  schedule: cosine
  crop_padding: 0
  flip: ${data.hints.flip}
