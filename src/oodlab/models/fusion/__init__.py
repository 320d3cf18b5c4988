"""Graph rewriting for inference."""

from oodlab.models.fusion.optimize import optimize_for_inference

__all__ = ["optimize_for_inference"]
