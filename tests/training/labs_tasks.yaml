task: labs_tasks.py:Labels
model:
  width: {default: 4, choices: [4, 6, 8]}
train: {epochs: 4, batch_size: 32, base_lr: 0.03}
exam: {batch_size: 16}
search: {ensemble: true}
