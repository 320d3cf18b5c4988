"""Lightning modules, data modules and callbacks that train classifiers and learned detectors."""
