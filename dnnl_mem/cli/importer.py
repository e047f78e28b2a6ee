"""The child process of the IPC check: it inverts the bytes behind each handle that its parent sends."""

from __future__ import annotations

import pickle
import sys

from dnnl_mem.engine import Engine

if __name__ == "__main__":
    with Engine(sys.argv[1]) as engine:
        for handle in pickle.load(sys.stdin.buffer):
            with engine.open_ipc(handle) as storage, storage.map() as array:
                array ^= 0xFF
