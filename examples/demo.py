"""The main job: map a weight matrix, edit part of it through a sub-storage, and check it against NumPy.

Usage: python examples/demo.py [DEVICE]
"""

import sys

import numpy as np

import dnnl_mem as dm
from dnnl_mem.testing import SimulatedDevice

ROWS, COLUMNS = 1024, 1024
FIRST, LAST = 256, 320


def edit_weights(engine, simulated=None):
    print(f"{engine.info.name} ({engine.info.product})")
    weights = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    storage = engine.allocate(weights.nbytes, tag="weights")
    print(f"  allocated {storage.nbytes:,} bytes of {storage.kind} memory")
    counted = [0, 0]

    def report(step, down, up):
        """A simulated device counts its traffic. On a real one, this is what the access mode asks for."""
        if simulated is not None:
            down, up = simulated.bytes_to_host - counted[0], simulated.bytes_to_device - counted[1]
            counted[:] = simulated.bytes_to_host, simulated.bytes_to_device
        moved = f"{down:>9,} bytes to the host, {up:>9,} to the device"
        print(f"  {step:<38}{'in place, nothing moved' if storage.is_host_accessible else moved}")

    with storage.map(np.float32, weights.shape, access="discard") as matrix:
        matrix[:] = weights
    report("wrote the matrix (discard)", 0, storage.nbytes)

    row_bytes = weights[0].nbytes
    part = storage.sub_storage(FIRST * row_bytes, (LAST - FIRST) * row_bytes)
    with part.map(np.float32, (-1, COLUMNS)) as rows:
        rows *= 0.5
    report(f"halved rows {FIRST} to {LAST - 1} (read_write)", part.nbytes, part.nbytes)

    weights[FIRST:LAST] *= 0.5
    with storage.map(np.float32, weights.shape, access="read") as matrix:
        np.testing.assert_array_equal(matrix, weights)
    report("read it all back (read)", storage.nbytes, 0)
    print("  the result equals NumPy's")


def main(device=None):
    with dm.Engine(device) as engine:
        edit_weights(engine)
    if dm.Kind.DEVICE not in engine.info.kinds:
        print("\nThe CPU maps in place. The simulated device shows what an accelerator would move.\n")
        simulated = SimulatedDevice()
        with dm.Engine(simulated) as engine:
            edit_weights(engine, simulated)


if __name__ == "__main__":
    main(*sys.argv[1:])
