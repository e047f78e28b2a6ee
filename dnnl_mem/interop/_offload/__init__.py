"""Running a module that is larger than its device. `plan`, `schedule` and `host_memory` never use torch.

A *block* is a submodule that may be streamed. A *layer* is a group of a block's weights that are resident or
streamed together. A *slot* is device memory that holds one block's streamed weights at a time.
"""
