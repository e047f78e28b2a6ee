"""The child process of the IPC check: it inverts the bytes behind each handle that its parent sends."""

import pickle
import sys

import dnnl_mem as dm

if __name__ == "__main__":
    with dm.Engine(sys.argv[1]) as engine:
        for handle in pickle.load(sys.stdin.buffer):
            with engine.open_ipc(handle) as storage, storage.map() as array:
                array ^= 0xFF
