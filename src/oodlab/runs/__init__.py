"""The commands, each a sequence of steps, and the run directory that they write."""
