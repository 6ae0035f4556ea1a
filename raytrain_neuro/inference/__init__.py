"""The one predictor, and what it writes."""
