"""A run's figures. `raytrain_neuro.plots` is their public home."""
