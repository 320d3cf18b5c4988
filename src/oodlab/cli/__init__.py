"""The command line and the Python API: they resolve the config into a `Job`, and run it."""
