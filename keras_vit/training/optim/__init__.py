"""Optimisers, learning-rate schedules, and layer-wise rates and freezing."""
