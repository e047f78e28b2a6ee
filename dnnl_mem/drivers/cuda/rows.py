"""Gathering and scattering rows with one launch of a kernel that the driver compiles from PTX.

The work is cut into tiles of about equal size: several whole rows if they are short, else one stretch of one
row. A block takes a tile, reads its rows' offsets into shared memory together, since the tables are across
the link, and then copies with neighbouring threads on neighbouring bytes.
"""

from __future__ import annotations

import struct
from ctypes import byref, c_char_p, c_void_p

from dnnl_mem.drivers.base import RowKernel
from dnnl_mem.drivers.cuda.context import Context

_THREADS = 256
_UNITS_PER_TILE = 1024
_MAX_BLOCKS = 65535
_JOB = struct.Struct("=9Q2I")

PTX = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry copy_rows(.param .align 8 .b8 job[{_JOB.size}])
{{
    .shared .align 16 .b8 starts[{16 * _THREADS}];
    .reg .pred %skip, %listed, %by1, %by2, %by4, %by8, %by16;
    .reg .b32 %unit, %tile_rows, %thread, %word, %rows, %width, %units, %index, %row, %column, %slot;
    .reg .b32 %a, %b, %c, %d;
    .reg .b64 %dst, %dst_table, %src, %src_table, %count, %nbytes, %tile_bytes, %stretches, %tiles;
    .reg .b64 %tile, %blocks, %first, %offset, %left, %wide, %mine, %entry, %to, %from;

    ld.param.u64 %dst, [job];
    ld.param.u64 %dst_table, [job + 8];
    ld.param.u64 %src, [job + 16];
    ld.param.u64 %src_table, [job + 24];
    ld.param.u64 %count, [job + 32];
    ld.param.u64 %nbytes, [job + 40];
    ld.param.u64 %tile_bytes, [job + 48];
    ld.param.u64 %stretches, [job + 56];
    ld.param.u64 %tiles, [job + 64];
    ld.param.u32 %tile_rows, [job + 72];
    ld.param.u32 %unit, [job + 76];
    setp.eq.u32 %by1, %unit, 1;
    setp.eq.u32 %by2, %unit, 2;
    setp.eq.u32 %by4, %unit, 4;
    setp.eq.u32 %by8, %unit, 8;
    setp.eq.u32 %by16, %unit, 16;
    mov.u32 %thread, %tid.x;
    mov.u32 %word, %ctaid.x;
    cvt.u64.u32 %tile, %word;
    mov.u32 %word, %nctaid.x;
    cvt.u64.u32 %blocks, %word;

TILE:
    // The tile is `rows` rows from row `first`, and `width` units of each from byte `offset`.
    div.u64 %first, %tile, %stretches;
    rem.u64 %offset, %tile, %stretches;
    mul.lo.u64 %offset, %offset, %tile_bytes;
    cvt.u64.u32 %wide, %tile_rows;
    mul.lo.u64 %first, %first, %wide;
    sub.u64 %left, %count, %first;
    min.u64 %left, %left, %wide;
    cvt.u32.u64 %rows, %left;
    sub.u64 %left, %nbytes, %offset;
    min.u64 %left, %left, %tile_bytes;
    cvt.u32.u64 %width, %left;
    div.u32 %width, %width, %unit;
    mul.lo.u32 %units, %rows, %width;

    // Thread i finds where the tile's row i starts on each side.
    setp.ge.u32 %skip, %thread, %rows;
    @%skip bra FOUND;
    cvt.u64.u32 %mine, %thread;
    add.u64 %mine, %mine, %first;
    mul.lo.u64 %to, %mine, %nbytes;
    mov.u64 %from, %to;
    setp.ne.u64 %listed, %dst_table, 0;
    mad.lo.u64 %entry, %mine, 8, %dst_table;
    @%listed ld.global.u64 %to, [%entry];
    setp.ne.u64 %listed, %src_table, 0;
    mad.lo.u64 %entry, %mine, 8, %src_table;
    @%listed ld.global.u64 %from, [%entry];
    add.u64 %to, %to, %dst;
    add.u64 %to, %to, %offset;
    add.u64 %from, %from, %src;
    add.u64 %from, %from, %offset;
    mov.u32 %slot, starts;
    mad.lo.u32 %slot, %thread, 16, %slot;
    st.shared.v2.u64 [%slot], {{%to, %from}};
FOUND:
    bar.sync 0;

    mov.u32 %index, %thread;
UNIT:
    setp.ge.u32 %skip, %index, %units;
    @%skip bra COPIED;
    div.u32 %row, %index, %width;
    rem.u32 %column, %index, %width;
    mov.u32 %slot, starts;
    mad.lo.u32 %slot, %row, 16, %slot;
    ld.shared.v2.u64 {{%to, %from}}, [%slot];
    mad.wide.u32 %to, %column, %unit, %to;
    mad.wide.u32 %from, %column, %unit, %from;
    @%by16 ld.global.v4.u32 {{%a, %b, %c, %d}}, [%from];
    @%by16 st.global.v4.u32 [%to], {{%a, %b, %c, %d}};
    @%by8 ld.global.v2.u32 {{%a, %b}}, [%from];
    @%by8 st.global.v2.u32 [%to], {{%a, %b}};
    @%by4 ld.global.u32 %a, [%from];
    @%by4 st.global.u32 [%to], %a;
    @%by2 ld.global.u16 %a, [%from];
    @%by2 st.global.u16 [%to], %a;
    @%by1 ld.global.u8 %a, [%from];
    @%by1 st.global.u8 [%to], %a;
    add.u32 %index, %index, {_THREADS};
    bra UNIT;
COPIED:
    bar.sync 0;

    add.u64 %tile, %tile, %blocks;
    setp.lt.u64 %skip, %tile, %tiles;
    @%skip bra.uni TILE;
    ret;
}}
"""


class CudaRowKernel(RowKernel):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cuda = context.cuda
        self._function = 0
        # Threads that race to the first launch each load a module, which is simpler than making them wait.
        self._modules: list[int] = []

    def copy(
        self,
        stream: int,
        dst: int,
        dst_table: int,
        src: int,
        src_table: int,
        count: int,
        nbytes: int,
        unit: int,
    ) -> None:
        tile_bytes = _UNITS_PER_TILE * unit
        tile_rows = min(tile_bytes // nbytes, _THREADS) or 1
        stretches = -(-nbytes // tile_bytes)
        tiles = -(-count // tile_rows) * stretches
        job = _JOB.pack(
            dst, dst_table, src, src_table, count, nbytes, tile_bytes, stretches, tiles, tile_rows, unit
        )
        function = self._function or self._load()
        shape = min(tiles, _MAX_BLOCKS), 1, 1, _THREADS, 1, 1
        self._context.call(self._cuda.cuLaunchKernel, function, *shape, 0, stream, byref(c_char_p(job)), None)

    def close(self) -> None:
        while self._modules:
            self._context.release(self._cuda.cuModuleUnload, self._modules.pop())

    def _load(self) -> int:
        module = self._context.ask(c_void_p, self._cuda.cuModuleLoadData, PTX.encode())
        self._modules.append(module)
        self._function = self._context.ask(c_void_p, self._cuda.cuModuleGetFunction, module, b"copy_rows")
        return self._function
