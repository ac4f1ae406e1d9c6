"""What `scripts/gpu` runs: everything that needs a GPU, in a few minutes."""
