"""Stores results in a run folder, and reads them."""
