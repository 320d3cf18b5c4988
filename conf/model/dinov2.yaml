# The default for data=folder: a frozen DINOv2-small that sees the whole image. docs/own-images.md describes it.
defaults:
  - timm
  - _self_

name: vit_small_patch14_reg4_dinov2.lvd142m
size: 224
crop_fraction: 1
max_aspect_ratio: 1
cross_fit: true
recipe: # for trainable=all
  lr: 0.00003
hints:
  auto_detector: kernel_ensemble # what `auto` is while the backbone is frozen
