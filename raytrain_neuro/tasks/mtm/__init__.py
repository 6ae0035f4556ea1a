"""Multi-task masked spike modelling."""
