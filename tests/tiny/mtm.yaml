extends: mtm
data: {window: 0.2}
model: {width: 4, heads: 1, layers: 1}
train: {epochs: 2, batch_size: 128, validate_every: 1}
search: {trials: 2, baselines: false}
