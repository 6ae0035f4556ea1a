"""What the figures of tasks and of searches share."""
