tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: null # null is logs/ in the run directory
  name: tensorboard
  version: "" # a resumed run continues in the same directory
  default_hp_metric: false
