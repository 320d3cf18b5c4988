# Add the detector's own arguments with +detectors.pytorch_ood.NAME=VALUE.
pytorch_ood:
  _target_: oodlab.detectors.PytorchOod
  name: ??? # a class of pytorch_ood.detector, such as SHE
  inner: [] # layers, for one that reads feature maps
  sample_size: 50000 # training images
