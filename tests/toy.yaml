task: toy.py:ToyTask
train:
  epochs: 6
  batch_size: 8
  base_lr: {default: 0.02, low: 1e-4, high: 0.1, log: true}
search: {trials: 3}
