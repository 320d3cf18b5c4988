"""The commands that take plain arguments, one per module.

`SUMMARY` is the help text. `add_arguments` declares the arguments, and `run_command` receives them by name
and imports its own dependencies, to keep startup short.
"""
