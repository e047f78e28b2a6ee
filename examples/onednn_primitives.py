"""Run oneDNN's matmul and convolution on our storages, through its C API.

Usage: python examples/onednn_primitives.py

Needs `pip install onednn-cpu-gomp==2023.2.0`.
"""

import contextlib
import ctypes
import importlib.metadata
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p

import numpy as np

import dnnl_mem as dm

# From dnnl_types.h.
CPU_ENGINE, IN_ORDER, F32, INFERENCE, DIRECT = 1, 1, 3, 96, 1
SOURCE, WEIGHTS, DESTINATION = 1, 33, 17
Dims = c_int64 * 12


class Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class OneDnn(contextlib.ExitStack):
    """A oneDNN engine and stream. Leaving the `with` block destroys all that was created on them."""

    def __init__(self):
        super().__init__()
        files = importlib.metadata.files("onednn-cpu-gomp")
        self.library = ctypes.CDLL(next(file for file in files if file.name == "libdnnl.so.3").locate())
        self.engine = self.create("engine", "engine_create", CPU_ENGINE, c_size_t(0))
        self.stream = self.create("stream", "stream_create", self.engine, IN_ORDER)

    def call(self, function, *arguments):
        if status := getattr(self.library, f"dnnl_{function}")(*arguments):
            raise RuntimeError(f"dnnl_{function} returned status {status}")

    def create(self, noun, function, *arguments):
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        self.callback(self.call, f"{noun}_destroy", handle)
        return handle

    def describe(self, view):
        layout = Dims(*view.shape), F32, Dims(*(stride // view.dtype.itemsize for stride in view.strides))
        return self.create("memory_desc", "memory_desc_create_with_strides", len(view.shape), *layout)

    def run(self, operation, views, before=(), after=()):
        """Run a primitive on source, weights and destination views, and wait for it."""
        source, weights, destination = descriptions = [self.describe(view) for view in views]
        settings = (self.engine, *before, source, weights, None, destination, *after, None)
        description = self.create("primitive_desc", f"{operation}_primitive_desc_create", *settings)
        primitive = self.create("primitive", "primitive_create", description)
        memories = [
            self.create("memory", "memory_create", each, self.engine, c_void_p(view.storage.data_handle))
            for view, each in zip(views, descriptions, strict=True)
        ]
        arguments = (Argument * 3)(*zip((SOURCE, WEIGHTS, DESTINATION), memories, strict=True))
        self.call("primitive_execute", primitive, self.stream, len(arguments), arguments)
        self.call("stream_wait", self.stream)


def main():
    rng = np.random.default_rng(0)
    left, right, images, filters = (
        rng.standard_normal(shape, np.float32) for shape in [(64, 96), (96, 48), (2, 3, 16, 16), (8, 3, 3, 3)]
    )
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), axis=(2, 3))
    convolved = np.einsum("nchwij,ocij->nohw", windows, filters)
    unit_strides_and_no_padding = (Dims(1, 1), Dims(), Dims(), Dims())
    jobs = [
        ("matmul", left, right, left @ right, (), ()),
        ("convolution_forward", images, filters, convolved, (INFERENCE, DIRECT), unit_strides_and_no_padding),
    ]

    with dm.Engine("cpu") as engine, OneDnn() as onednn:
        for operation, source, weights, expected, before, after in jobs:
            result = engine.allocate(expected.nbytes).view(np.float32, expected.shape)
            onednn.run(operation, [engine.upload(source), engine.upload(weights), result], before, after)
            with result.map(access="read") as actual:
                np.testing.assert_allclose(actual, expected, atol=1e-4)
            print(f"oneDNN's {operation} wrote {result.shape} into our storage, and agrees with NumPy")


if __name__ == "__main__":
    main()
