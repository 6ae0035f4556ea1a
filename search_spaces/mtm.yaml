# Masked spike modelling at a size that a laptop can search. docs/mtm.md explains every key.
#
# A plain value is fixed. {low, high} is a searched range and {choices: [...]} a searched list;
# `default` is the first trial's value, and the one that `train` uses.
# A range whose edge wins widens up to its `limits`.
task: mtm

data:
  bin_size: 0.02              # seconds; the window is 1 s, or the trial's length if that is shorter
  keep_wider_bins: true       # for a file of counts
  val_fraction: 0.1

exam:
  masks_per_mode: 1           # with only a few sessions, raise this and val_fraction for a steadier score
  non_target_regions: [void]  # labels that the region modes never pick

masking:
  ratio: {default: 0.4, low: 0.2, high: 0.65, limits: [0.05, 0.9]}
  causal_ratio: {default: 0.12, low: 0.1, high: 0.25}
  weights:                    # how often each mode is drawn
    neuron: 4
    causal: {default: 1.2, low: 0.6, high: 2.5, log: true, limits: [0.1, 20]}
    inter_region: 1
    intra_region: 2
  per_window: {default: true, choices: [true, false]}
  equal_entries: true

model:
  body: {default: recurrent, choices: [recurrent, feedforward, transformer]}
  width: {default: 64, choices: [64, 96]}
  layers: {default: 1, choices: [1, 2]}
  heads: 4
  feedforward: 2
  nonlinearity: {default: softplus, choices: [softplus, sigmoid]}
  dropout: {default: 0.08, low: 0.02, high: 0.18, limits: [0, 0.6]}
  forecast_dropout: {default: 0.55, low: 0.1, high: 0.85}
  dropout_style: window
  stitcher_width: null
  final_norm: false
  start: data
  scale_inputs: true
  smoothing: [2, 6]           # bins
  smoothing_scale: {default: 0.8, low: 0.4, high: 1.6, log: true, limits: [0.1, 10]}
  extend_smoothing: true
  correct_for_mask: true
  session_positions: true
  prefix_tokens: false
  autoregressive: true
  spike_history: [1, 5, 30]   # bins
  coupling: true
  nearest_neighbours: true

train:
  # At a flat rate with averaged weights, every validation scores a finished model.
  lr_schedule: constant
  warmup_steps: 40
  weight_average: 0.25
  epochs: 30
  batch_size: 24
  even_batches: true
  base_lr: {default: 6e-4, low: 3e-4, high: 9e-4, log: true, limits: [1e-5, 1e-2]}   # x sqrt(batch_size) is the rate
  stitcher_lr_scale: {default: 0.25, low: 0.06, high: 0.8, log: true, limits: [1e-3, 3]}
  readout_lr_scale: {default: 1.7, low: 0.8, high: 3, log: true, limits: [0.1, 30]}
  history_lr_scale: 8
  readout_l2: {default: 150, low: 50, high: 500, log: true, limits: [1, 30000]}
  validate_every: 5           # epochs
  patience: {default: 4, low: 3, high: 7}                      # validations

with_time_budget:             # a trial then goes on for as long as it gains
  train.epochs: 300
  train.weight_average: 0.5
  model.width: {default: 96, choices: [96, 128]}
  search.first_rung: 0.2      # earlier scores favour high rates, which end worse

search:
  objective: bps
  trials: 8
  retrain_share: 0.3
  ensemble: auto
  family: [model.body]
  starts:                     # with the defaults, what benchmarks/portfolio.py picks
    - {masking.ratio: 0.55, masking.weights.causal: 1.6, masking.per_window: false, model.forecast_dropout: 0.75,
       train.stitcher_lr_scale: 0.1, train.readout_lr_scale: 2, train.readout_l2: 250}
    - {model.body: feedforward, model.layers: 2, model.nonlinearity: sigmoid, model.forecast_dropout: 0.3,
       masking.ratio: 0.3, masking.weights.causal: 0.8, train.base_lr: 5e-4, train.stitcher_lr_scale: 0.4,
       train.readout_lr_scale: 1.3, train.readout_l2: 100, train.patience: 6}
    - {model.nonlinearity: sigmoid, model.forecast_dropout: 0.3, masking.ratio: 0.3, masking.weights.causal: 0.8,
       train.base_lr: 5e-4, train.stitcher_lr_scale: 0.4, train.readout_lr_scale: 1.3, train.readout_l2: 100,
       train.patience: 6}
