# For a frozen backbone. With model=dinov2, `auto` is this detector.
kernel_ensemble:
  _target_: oodlab.detectors.KernelEnsemble
  reference_count: 3000 # training images that are stored and compared with
