extends: vision
data:
  image_height: 8
model:
  gabor_filters: 4
  gabor_grid: 3
  layers: 1
  width: 4
train:
  epochs: 2
  batch_size: 128
  validate_every: 1
search:
  trials: 2
