# @package _global_
# One short epoch on the CPU. An operation that produces NaN raises an error with its traceback.
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 1
  limit_train_batches: 10
  detect_anomaly: true
  log_every_n_steps: 1
