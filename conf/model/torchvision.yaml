# Any torchvision classifier, with its default ImageNet weights.
defaults:
  - timm
  - _self_

architecture: torchvision
name: resnet18
