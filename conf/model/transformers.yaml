# A Hugging Face image classifier, with its own processor and labels: OWNER/REPO, OWNER/REPO@REVISION or a directory.
defaults:
  - timm
  - _self_

architecture: transformers
name: microsoft/resnet-50
max_aspect_ratio: null # as the processor does
squash: null # resize without preserving the aspect ratio
resize_library: null # transformers, or pillow, which decodes a large JPEG faster
bgr: null # the network takes its channels in reverse order
recipe: # for trainable=all
  lr: 0.00005
