"""Calibrates a saved guard again, on unlabeled images. docs/recalibration.md describes the method."""
