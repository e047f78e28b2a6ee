"""Private: moving bytes, through staging, the scheduler and the driver's kernels."""
