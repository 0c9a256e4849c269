"""One training run: a model, its data and a recipe become calls of `compile` and `fit`."""
