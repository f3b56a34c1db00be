"""Change a model: take out the neurons that do not count."""
