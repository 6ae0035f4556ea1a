"""Applies a run's winner to recordings, without Ray."""
