# Masked spike modelling at a size that a laptop can search. docs/mtm.md explains every key.
#
# A plain value is fixed. {low, high} is a searched range and {choices: [...]} a searched list;
# `default` is the first trial's value, and the one that `train` uses.
# A range whose edge wins widens up to its `limits`.
task: mtm

data:
  bin_size: 0.02              # seconds; the window is 1 s, or the trial's length if that is shorter
  val_fraction: 0.1

exam:
  masks_per_mode: 1           # with only a few sessions, raise this and val_fraction for a steadier score
  non_target_regions: [void]  # labels that the region modes never pick

masking:
  ratio: {default: 0.5, low: 0.35, high: 0.7, limits: [0.05, 0.9]}
  causal_ratio: {default: 0.1, low: 0.05, high: 0.3}
  weights:                    # how often each mode is drawn
    neuron: 4
    causal: {default: 1, low: 0.5, high: 3, log: true, limits: [0.1, 20]}
    inter_region: 1
    intra_region: 2
  per_window: false
  equal_entries: true

model:
  width: {default: 64, choices: [64, 128]}
  layers: {default: 1, choices: [1, 2]}
  heads: 4
  feedforward: 2
  dropout: {default: 0.12, low: 0.0, high: 0.3, limits: [0, 0.6]}
  dropout_style: window
  stitcher_width: null
  final_norm: false
  start: data
  scale_inputs: true
  smoothing: [2, 6]           # bins
  smoothing_scale: {default: 1, low: 0.4, high: 2, log: true, limits: [0.1, 10]}
  correct_for_mask: true
  session_positions: true

train:
  epochs: {default: 40, low: 30, high: 90, log: true, limits: [5, 2000]}
  batch_size: 24
  even_batches: true
  base_lr: {default: 5e-4, low: 2e-4, high: 2e-3, log: true, limits: [1e-5, 1e-2]}   # x sqrt(batch_size) is the peak
  warmup: 0.05
  stitcher_lr_scale: {default: 0.1, low: 0.02, high: 0.3, log: true, limits: [1e-3, 3]}
  readout_lr_scale: {default: 4, low: 1, high: 8, log: true, limits: [0.1, 30]}
  readout_l2: {default: 400, low: 50, high: 2000, log: true, limits: [1, 30000]}
  validate_every: 4           # epochs
  patience: {default: 5, low: 2, high: 8}                      # validations

search:
  objective: bps
  trials: 12
  retrain_share: 0.3
  ensemble: auto
  starts:                     # what did well on Steinmetz's sessions
    - {model.smoothing_scale: 0.6, train.epochs: 70, train.readout_lr_scale: 2, masking.ratio: 0.55}
