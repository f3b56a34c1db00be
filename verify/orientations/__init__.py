"""Check predicted orientations by training."""
