"""Each driver by itself, below the engine."""
