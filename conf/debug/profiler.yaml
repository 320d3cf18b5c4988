# @package _global_
# One epoch, with the time spent in each hook printed after every phase and the test.
trainer:
  max_epochs: 1
  profiler: simple
