"""Run a model on its data, and find its layers and their activations from the calls that it makes."""
