"""Controls for the stand-in for Linux's `xe` driver, which `xe.h` describes.

A process reads these variables as it starts:

    XE_GPU          `bmg` for an Arc B580, or `lnl` for a Lunar Lake
    XE_CARDS        how many there are
    XE_VRAM_MB      the memory of each card; by default too little for `dnnl-mem check` to fill 4 GiB
    XE_EACCES       1 makes opening a render node fail, as for a user outside the `render` group
    XE_NO_COMPILER  1 refuses SPIR-V, as the driver does when its compiler is not installed
    XE_PATIENCE_US  how long a batch stays queued if nobody waits for it
    XE_TRACE        1 prints bindings, batches, commands and refused calls
"""

import contextlib
import ctypes


class Xe:
    """The stand-in that is loaded in this process. Cards count from 0."""

    def __init__(self):
        self._process = ctypes.CDLL(None)

    @contextlib.contextmanager
    def hold(self, native_stream, *, until_needed=False):
        """Run none of a list's work within the block, not even what it has queued and not yet run.

        With `until_needed`, the hold also ends once the host waits and no other work can run. So right code
        never blocks, and code that lacks a wait always finds the work undone. A poll is no wait.

        Other lists go on, unless they wait for this one, or share its queue as those of low priority do.
        On a discrete card the driver makes small copies to and from the host on the CPU, after waiting for
        the list, so such a copy on a held list blocks.
        """
        assert native_stream, "a hold needs the handle of a command list"
        hold = self._process.xe_hold(ctypes.c_void_p(native_stream), ctypes.c_bool(until_needed))
        try:
            yield
        finally:
            self._process.xe_release(hold)

    def corrupt_peer_copies(self, corrupt):
        """Make copies, fills and kernels write wrong bytes if they touch another card's device memory."""
        self._process.xe_corrupt_peer_copies(ctypes.c_bool(corrupt))

    def device_bytes(self, card):
        """The card's own memory that this process has allocated. An integrated GPU has none."""
        return self._count("xe_device_bytes", card)

    def imported_bytes(self, card):
        """The device memory of other cards that has been imported into this one."""
        return self._count("xe_imported_bytes", card)

    def buffer_bytes(self):
        """All live buffers, in device or system memory, each once. Pinned pages of the process are none."""
        return self._count("xe_buffer_bytes")

    def copies(self):
        """How many copies, fills and kernels have run. Those that the driver makes on the CPU are none."""
        return self._count("xe_copies")

    def kernels_not_run(self):
        """How many kernels were reached that nothing stands in for."""
        return self._count("xe_kernels_not_run")

    def _count(self, name, *arguments):
        function = self._process[name]
        function.restype = ctypes.c_uint64
        return function(*arguments)
