# raytrain-neuro tune --space lightning_decoder.yaml --set data.file=day1.nwb data.target=position units=63
model: lightning_decoder.py:LitDecoder
data: lightning_decoder.py:Windows
metric: val_loss
mode: min
param_space:
  lr: {low: 1e-3, high: 1e-1, log: true}
  width: {choices: [32, 64]}
  data.batch_size: {choices: [8, 16]}
trainer:
  gradient_clip_val: 1.0
train:
  epochs: 20
