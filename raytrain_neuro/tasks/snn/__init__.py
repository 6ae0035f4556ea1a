"""A spiking classifier whose input is made as the simulation runs."""
