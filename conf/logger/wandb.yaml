# Arguments of wandb.init. Add any other with +logger.NAME=.
_target_: oodlab.runs.loggers.FaultTolerantWandbLogger
project: oodlab
entity: null
mode: null # offline keeps everything in the run directory; null follows $WANDB_MODE
name: null
group: null # null is the name of the sweep's directory
tags: null
