"""Metrics whose state is additive float64 sums."""
