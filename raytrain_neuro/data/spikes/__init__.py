"""Spike recordings, from files to binned and split rows."""
