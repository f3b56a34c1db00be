"""The ε-rank of a layer, and what it bounds."""
