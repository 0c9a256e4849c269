"""Recipes: the settings of a run, the named ones, and what they change in a model."""
