"""Training runs that follow the ε-rank."""
