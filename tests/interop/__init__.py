"""Tests against real frameworks."""
