"""Brings a run folder of an earlier format up to date as it is read. This package alone knows those formats."""
