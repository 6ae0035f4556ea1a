task: vision
data:
  image_height: 56
model:
  gabor_filters: 32
  layers: 1
  width: 64
  input_kernel: 3
  hidden_kernel: 3
  input_frames: 7
  pad_input: true
  activation: relu
  readout: average
  readout_spread: 0.35
  read_all_layers: true
loss:
  scaling: mean
  smoothness: 0
  readout_l1: 0.003
train:
  epochs: 18
  batch_size: 32
  base_lr: 0.015
  readout_lr_scale: 0.3
  weight_decay: 0.2
  shift: 0.05
  lr_schedule: onecycle
  validate_every: 3
