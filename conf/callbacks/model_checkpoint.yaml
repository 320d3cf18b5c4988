# With a monitored metric, the best epoch is tested instead of the last.
model_checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: null # null is checkpoints/PHASE/ in the run directory
  monitor: val/loss
  mode: min
  save_top_k: 1
