# raytrain-neuro tune --space ridge.yaml --data recordings/ --set data.targets=position
task: decode
model: sklearn.linear_model:Ridge
param_space:
  alpha: {low: 1.0, high: 1e6, log: true}
  features.smoothing: {low: 0.02, high: 1.0, log: true}
