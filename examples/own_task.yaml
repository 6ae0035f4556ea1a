task: own_task.py:DecoderTask   # beside this file

data:
  signals: velocity   # the simulated sessions have it

model:
  width: {default: 32, choices: [16, 32, 64]}

train:
  epochs: 12
  batch_size: 16
  base_lr: {default: 3e-3, low: 1e-4, high: 3e-2, log: true}

search:
  trials: 8
  ensemble: true
