"""Tests that need the simulated device: its holds, its figures and its injected failures."""
