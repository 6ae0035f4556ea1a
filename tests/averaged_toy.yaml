extends: toy.yaml
task: averaged_toy.py:AveragedToyTask
train: {epochs: 1}
search: {ensemble: auto, prune: false}
