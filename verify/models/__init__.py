"""Work on a user's own torch model."""
