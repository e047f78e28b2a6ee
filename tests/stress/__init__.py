"""Random, failing and interrupted use of the simulated device."""
