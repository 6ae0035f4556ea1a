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
  ratio: {default: 0.5, low: 0.3, high: 0.7, limits: [0.05, 0.9]}
  causal_ratio: {default: 0.1, low: 0.05, high: 0.3}
  weights:                    # how often each mode is drawn
    neuron: 4
    causal: {default: 1, low: 0.5, high: 3, log: true, limits: [0.1, 20]}
    inter_region: 1
    intra_region: 2
  per_window: false
  equal_entries: true

model:
  body: {default: transformer, choices: [transformer, feedforward]}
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
  extend_smoothing: {default: false, choices: [false, true]}
  correct_for_mask: true
  session_positions: true
  prefix_tokens: false
  autoregressive: true
  spike_history: [3, 30]      # bins

train:
  epochs: {default: 40, low: 25, high: 100, log: true, limits: [5, 2000]}
  batch_size: 24
  even_batches: true
  base_lr: {default: 5e-4, low: 2.5e-4, high: 2.5e-3, log: true, limits: [1e-5, 1e-2]}   # x sqrt(batch_size) is the peak
  warmup: 0.05
  stitcher_lr_scale: {default: 0.1, low: 0.03, high: 1, log: true, limits: [1e-3, 3]}
  readout_lr_scale: {default: 4, low: 1, high: 8, log: true, limits: [0.1, 30]}
  readout_l2: {default: 400, low: 40, high: 1200, log: true, limits: [1, 30000]}
  validate_every: 4           # epochs
  patience: {default: 5, low: 2, high: 8}                      # validations

search:
  objective: bps
  trials: 10
  retrain_share: 0.3
  ensemble: auto
  starts:                     # what did well on many units, on long recordings of few units, and on few trials
    - {train.epochs: 75, model.smoothing_scale: 0.7, model.dropout: 0.1, masking.ratio: 0.55, train.readout_l2: 280}
    - {model.extend_smoothing: true, train.epochs: 50, train.base_lr: 1e-3, train.stitcher_lr_scale: 0.3,
       train.readout_l2: 100, masking.ratio: 0.42, model.dropout: 0.08}
    - {model.extend_smoothing: true, model.layers: 2, train.epochs: 36, train.base_lr: 1.5e-3, masking.ratio: 0.6,
       model.dropout: 0.16, train.readout_l2: 450}
