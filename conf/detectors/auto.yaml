auto:
  _target_: oodlab.detectors.Auto
  bank_size: 10000 # training images
  early: null # a layer's name; null is the stage at a third of the depth
  late: null # null is the last stage
  encoder: null # an auxiliary timm encoder, such as vit_small_patch14_dinov2.lvd142m
  encoder_size: null # null is 168 pixels for small images, else 224
