"""Accelerator memory for Python DNN frameworks."""
