# One SLURM job for each job of a multirun. Every setting of Hydra's submitit launcher can be overridden.
defaults:
  - submitit_slurm
  - _self_

name: oodlab_${hydra.job.name}
timeout_min: 240 # must hold at least one epoch
max_num_timeout: 20 # how often a job that runs out of time is requeued
gpus_per_node: 1
cpus_per_task: 4
mem_gb: 16
stderr_to_stdout: true
