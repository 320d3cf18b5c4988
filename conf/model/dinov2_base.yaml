# The larger backbone: it rejects more OOD images, and takes about 3.5 times as long.
defaults:
  - dinov2
  - _self_

name: vit_base_patch14_reg4_dinov2.lvd142m
