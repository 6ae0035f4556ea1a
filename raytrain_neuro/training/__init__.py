"""The Task interface and the one training loop, free of Ray."""
