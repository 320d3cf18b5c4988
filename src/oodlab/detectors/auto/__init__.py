"""The default detector, a weighted sum of score components."""
