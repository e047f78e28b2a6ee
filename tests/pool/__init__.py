"""The pools, mostly through the public API on the simulated device."""
