# @package _global_
# Lightning's fast_dev_run: one training and one validation batch per phase.
trainer:
  fast_dev_run: true
