extends: decode
model: {width: 8, layers: 1}
train: {epochs: 2, max_steps: null, batch_size: 64, validate_every_steps: null}
search: {trials: 2, baselines: false}
