extends: snn
train: {epochs: 2, batch_size: 210, validate_every: 1}
stimulus: {steps: 5, start: 1, end: 4}
model: {width: 12}
search: {trials: 2}
