"""Sharing memory between processes, beyond what every engine is put through."""
