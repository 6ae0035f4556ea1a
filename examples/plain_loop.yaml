# raytrain-neuro tune --space plain_loop.yaml --set file=day1.nwb target=position
trainer: plain_loop.py:fit
metric: val_loss
mode: min
param_space:
  lr: {low: 1e-3, high: 3e-2, log: true}
  width: {choices: [32, 64]}
  dropped: {low: 0.0, high: 0.4}
  batch_size: {choices: [8, 16]}
  file: day1.nwb
  target: position
train:
  epochs: 20
search:
  trials: 12
