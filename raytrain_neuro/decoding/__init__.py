"""Scores decoded behaviour on the test split, and tests it against chance."""
