# Decodes behaviour from spikes: --set data.targets=NAME says what. docs/decode.md explains every key.
task: decode

data:
  val_fraction: 0.1

model:
  body: {default: recurrent, choices: [recurrent, residual, convolutional, transformer]}
  head: {default: regression, choices: [regression, classification]}
  width: {default: 64, choices: [32, 64, 128]}
  layers: {default: 2, choices: [0, 1, 2, 3]}
  # These three are in seconds. No stride is shorter than a bin.
  stride: {default: 0.08, low: 0.05, high: 0.2, log: true, limits: [0.01, 0.5]}
  smoothing: {default: 0.03, low: 0.01, high: 0.3, log: true, limits: [0.003, 2]}
  context: {default: 4, low: 1.5, high: 10, log: true, limits: [0.2, 30]}
  unit_dropout: {default: 0.15, low: 0.1, high: 0.45, limits: [0, 0.9]}
  bin_dropout: {default: 0.1, low: 0.0, high: 0.4, limits: [0, 0.8]}
  gain_noise: {default: 0.0, low: 0.0, high: 0.8, limits: [0, 2]}
  offset_noise: {default: 0.2, low: 0.0, high: 0.35, limits: [0, 2]}

train:
  # At a flat rate with averaged weights, every validation scores a finished model.
  lr_schedule: constant
  warmup_steps: 50
  weight_average: 0.25
  max_steps: 1500
  base_lr: {default: 5e-3, low: 2e-3, high: 1.2e-2, log: true, limits: [1e-4, 5e-2]}
  weight_decay: {default: 0.3, low: 0.1, high: 3, log: true, limits: [1e-3, 10]}
  input_l2: {default: 10, low: 1, high: 100, log: true, limits: [0.01, 3000]}
  batch_size: {default: 8, choices: [8, 16, 48]}
  reverse_time: {default: false, choices: [false, true]}   # suits a position, and not a velocity
  validate_every_steps: 50
  patience: {default: 24, low: 12, high: 32}               # validations

with_time_budget:             # a trial then goes on for as long as it gains
  train.max_steps: 20000
  train.epochs: 20000
  search.first_rung: 0.02

search:
  trials: 16
  first_rung: 0.2
  retrain_share: 0.4
  ensemble: auto
  family: [model.body, model.head]
  starts:                     # with the defaults, what benchmarks/portfolio.py picks, and one more for positions
    - {model.head: classification, model.layers: 1, model.context: 8, model.smoothing: 0.2, model.bin_dropout: 0.35,
       model.gain_noise: 0.5, model.offset_noise: 0, train.batch_size: 16, train.reverse_time: true, train.input_l2: 30,
       train.patience: 16}
    - {model.body: residual, train.input_l2: 5}
    - {model.layers: 3, model.bin_dropout: 0.05, train.base_lr: 3.5e-3, train.input_l2: 3}
    - {model.body: residual, model.head: classification, model.layers: 1, model.width: 128, model.context: 8,
       model.smoothing: 0.2, model.bin_dropout: 0.35, model.gain_noise: 0.5, model.offset_noise: 0,
       train.reverse_time: true, train.input_l2: 5, train.patience: 28}
