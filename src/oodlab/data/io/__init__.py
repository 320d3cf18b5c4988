"""Decoding of image files, image lists, label tables, .npz files and Python inputs into arrays."""
