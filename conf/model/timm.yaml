# Any timm model: a name such as resnet18.a1_in1k, 'hf-hub:OWNER/REPO' or 'local-dir:FOLDER'.
defaults:
  - base
  - _self_

architecture: timm
name: resnet18.a1_in1k
pretrained: true # with weights=FILE nothing is downloaded
trainable: head
recipe: # for trainable=all
  epochs: 10
  batch_size: 32
  optimizer: adamw
  lr: 0.0003
  weight_decay: 0.01
  schedule: cosine
  crop_padding: 0
  flip: ${data.hints.flip}
