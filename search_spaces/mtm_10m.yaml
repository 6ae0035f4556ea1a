# The published MtM model (Zhang et al. 2024), about 10.7M shared parameters. It needs a GPU.
# `train --space mtm_10m` runs the published recipe; `tune` searches around it.
task: mtm

masking:
  ratio: {default: 0.3, low: 0.1, high: 0.6}
  causal_ratio: {default: 0.1, low: 0.05, high: 0.4}

model:
  width: 256
  layers: 12
  heads: 8
  stitcher_width: 668
  dropout: 0.2

train:
  epochs: 200
  batch_size: 16
  base_lr: {default: 1e-4, low: 1e-5, high: 1e-3, log: true}   # the peak rate is this x sqrt(batch_size)
  weight_decay: 1e-4
  warmup: 0.15
  monitor: loss               # the best checkpoint and patience follow the validation loss, as published
  patience: {default: null, choices: [null, 10, 25, 50]}        # null never stops early
  checkpoint_every_seconds: 300

search:
  objective: bps
  trials: 32
