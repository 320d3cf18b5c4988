# Arguments of Lightning's Trainer. Add any other with +trainer.NAME=.
accelerator: auto # CUDA, else MPS, else the CPU
devices: 1
max_epochs: null # null is the recipe's; the schedule is scaled to it
precision: auto # bf16-mixed for convolutions on hardware that has it, else 32-true; for training only
log_every_n_steps: 50
num_sanity_val_steps: 0
