extends: cells
train: {epochs: 2, batch_size: 128, burn_in: 1, validate_every: 1}
model: {latent: 3, width: 6}
search: {trials: 2}
