"""Hydra config groups, installed as `oodlab.conf`."""
