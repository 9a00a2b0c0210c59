"""Predicts with a trained model: new rows go through the run's own preprocessing."""
