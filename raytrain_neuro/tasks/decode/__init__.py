"""Decodes behaviour from spikes."""
