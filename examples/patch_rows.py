"""Patch scattered rows of a large embedding table, moving only those rows.

Usage: python examples/patch_rows.py [DEVICE]
"""

import sys

import numpy as np

import dnnl_mem as dm

ROWS, WIDTH = 100_000, 128


def main(device=None):
    rng = np.random.default_rng(0)
    expected = rng.random((ROWS, WIDTH), np.float32)
    updated, replaced, sources, copies = rng.choice(ROWS, (4, 250), replace=False)
    gradients, fresh = rng.random((2, 250, WIDTH), np.float32)

    with dm.Engine(device) as engine:
        table, stream = engine.upload(expected, tag="embeddings"), engine.service_stream

        # Read, change and write back: the rows arrive as one packed array, behind one wait.
        with table.map_rows(updated) as rows:
            rows -= 0.01 * gradients
        expected[updated] -= 0.01 * gradients

        # Overwrite from the host, with nothing downloaded.
        stream.copy_rows(table, fresh, dst_rows=replaced)
        expected[replaced] = fresh

        # Row to row without leaving the device, as a KV cache does when a sequence forks.
        stream.copy_rows(table, table, dst_rows=copies, src_rows=sources)
        expected[copies] = expected[sources]

        np.testing.assert_array_equal(table.download(), expected)
        patched = len(updated) + len(replaced) + len(copies)
        print(
            f"{engine.info.name}: patched {patched} of {ROWS:,} rows, "
            f"{patched * expected[0].nbytes:,} of {table.nbytes:,} bytes; the table equals NumPy's"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
