"""A variational autoencoder for single-cell counts, over one or several paired modalities."""
