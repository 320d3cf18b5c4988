"""Metrics, the Lightning callbacks that compute them, and tuning."""
