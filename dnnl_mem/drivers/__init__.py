"""Private: one narrow interface to devices, and a driver for each backend."""
