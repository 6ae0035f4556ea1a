# Decodes behaviour from spikes: --set data.targets=NAME says what. docs/decode.md explains every key.
task: decode

data:
  val_fraction: 0.1

model:
  body: {default: recurrent, choices: [recurrent, convolutional, transformer]}
  head: {default: regression, choices: [regression, classification]}
  width: {default: 64, choices: [32, 64, 128]}
  layers: {default: 1, choices: [0, 1, 2]}
  # These three are in seconds. No stride is shorter than a bin.
  stride: {default: 0.08, low: 0.04, high: 0.2, log: true, limits: [0.01, 0.5]}
  smoothing: {default: 0.03, low: 0.01, high: 0.3, log: true, limits: [0.003, 2]}
  context: {default: 4, low: 1, high: 10, log: true, limits: [0.2, 30]}
  unit_dropout: {default: 0.3, low: 0.05, high: 0.5, limits: [0, 0.9]}
  bin_dropout: {default: 0.05, low: 0.0, high: 0.4, limits: [0, 0.8]}

train:
  max_steps: {default: 1000, low: 500, high: 4000, log: true, limits: [200, 100000]}
  base_lr: {default: 5e-3, low: 1e-3, high: 1.5e-2, log: true, limits: [1e-4, 5e-2]}
  weight_decay: {default: 0.3, low: 0.05, high: 4, log: true, limits: [1e-3, 10]}
  input_l2: {default: 3, low: 1, high: 200, log: true, limits: [0.01, 3000]}
  batch_size: {default: 16, choices: [16, 48]}
  reverse_time: {default: false, choices: [false, true]}   # suits a position, and not a velocity
  validate_every_steps: 100
  patience: {default: 15, low: 8, high: 30}                # validations

search:
  trials: 16
  first_rung: 0.2
  retrain_share: 0.4
  ensemble: auto
  starts:                     # what did well on a position, on trials' classes, on a velocity, and with few units
    - {model.head: classification, model.context: 8, model.smoothing: 0.1, model.unit_dropout: 0.2,
       model.bin_dropout: 0.3, train.reverse_time: true, train.input_l2: 30}
    - {model.layers: 0, model.width: 32, model.stride: 0.05, model.smoothing: 0.04, model.unit_dropout: 0.1,
       model.bin_dropout: 0, train.batch_size: 48, train.max_steps: 1200, train.input_l2: 75, train.weight_decay: 3}
    - {model.body: convolutional, model.context: 2, train.max_steps: 1500}
    - {model.width: 32, model.context: 1.5, model.unit_dropout: 0.1, train.reverse_time: true, train.max_steps: 600}
