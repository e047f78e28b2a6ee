"""Front ends for frameworks. `torch` and `cupy` are public, and each imports its framework."""
