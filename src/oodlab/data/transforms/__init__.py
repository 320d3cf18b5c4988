"""Batched augmentations, distortions and corruptions."""
