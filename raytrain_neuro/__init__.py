"""Train and tune models of multi-session neural recordings."""
