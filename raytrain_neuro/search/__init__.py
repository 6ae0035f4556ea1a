"""How Optuna chooses a trial's values. This needs no Ray."""
