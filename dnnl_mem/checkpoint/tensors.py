"""An open checkpoint as its user sees it: names, and tensors that are still in their files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Self

from numpy.typing import DTypeLike

from dnnl_mem.checkpoint.files import open_checkpoint
from dnnl_mem.checkpoint.header import Shard
from dnnl_mem.checkpoint.source import Source
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.indices import BadIndexError, Index, basic_key
from dnnl_mem.pool.pools import reclaiming


class FileTensor:
    """A tensor in a file, or a part of one. It never changes, and keeps its file open unless that is closed.

    `Engine.load_safetensors`, `save_safetensors` and `np.asarray` read it. It cannot be pickled, so let each
    process open the checkpoint.
    """

    __slots__ = ("_source",)

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._source.shape

    @property
    def dtype(self) -> DType:
        """The element type, as for `TensorView.dtype`."""
        return self._source.dtype

    @property
    def nbytes(self) -> int:
        """The size of the elements, without any gaps."""
        return self._source.nbytes

    def __getitem__(self, key: Index | tuple[Index, ...]) -> FileTensor:
        """A part of this tensor, by NumPy's rules for integers and slices. Nothing is read."""
        source = self._source
        try:
            part = source.ghost()[basic_key(key)]
        except TypeError:
            raise TypeError("a file tensor takes integers and slices of integers; load it first") from None
        except (IndexError, OverflowError, ValueError) as error:
            refusal = InvalidArgumentError if isinstance(error, ValueError) else BadIndexError
            raise refusal(f"cannot index a file tensor of shape {source.shape}: {error}") from None
        return FileTensor(source.like(part))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Read the elements into a new array that the caller owns. Blocks."""
        if copy is False:
            raise InvalidArgumentError("a file tensor cannot become an array without a copy")
        source = self._source
        source.reader.check_unchanged()
        array = source.read(source.dtype)
        source.reader.check_unchanged()
        return array if dtype is None else reclaiming(partial(array.astype, dtype, copy=False))

    def __repr__(self) -> str:
        return f"<FileTensor {dtypes.name_of(self.dtype)} {self.shape} in {str(self._source.reader.path)!r}>"


class Checkpoint(Mapping[str, FileTensor]):
    """What `open_safetensors` gives: a read-only mapping of names to file tensors, in the files' order."""

    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards
        self._tensors = {name: FileTensor(each) for shard in shards for name, each in shard.tensors.items()}

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the files' `__metadata__`. Where shards disagree, the last one's value is given."""
        return {key: value for shard in self._shards for key, value in shard.metadata.items()}

    def __getitem__(self, name: str) -> FileTensor:
        """The tensor of this name. Nothing is read."""
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def close(self) -> None:
        """Close the files. Names, shapes and indexing still work; reading raises `InvalidArgumentError`."""
        for shard in self._shards:
            shard.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors, from {str(self._shards[0].reader.path)!r}>"


def open_safetensors(path: str | os.PathLike[str]) -> Checkpoint:
    """A read-only mapping of names to file tensors, from a safetensors file, an index or a folder.

    Blocks while it reads and checks the headers, and reads nothing else. A folder gives the checkpoint that
    transformers would load, unless it may be a leftover. The files stay open until the caller closes the
    mapping, or has dropped both it and its tensors. A header, an index or `config.json` may have 100 MB, and
    a tensor 64 axes.

    A faulty, unclear or changing checkpoint raises `InvalidArgumentError`, with the file, the cause and the
    remedy. It names what often gets mistaken for a checkpoint: a Git LFS or git-annex pointer, an HTML page,
    a pickle, a zip archive, GGUF, `.npy`, HDF5, gzip and zstd. A missing path or a refused read is an
    `OSError`, and a header that does not fit in memory an `OutOfMemoryError`.

    Examples:
        >>> tensors = {"w": np.arange(6).reshape(3, 2)}
        >>> dm.save_safetensors("model.safetensors", tensors, metadata={"step": "1"})
        >>> with dm.open_safetensors("model.safetensors") as checkpoint:
        ...     checkpoint.metadata, np.asarray(checkpoint["w"][2])
        ({'step': '1'}, array([4, 5]))
    """
    # A header of 100 MB takes several times that to parse.
    return Checkpoint(reclaiming(partial(open_checkpoint, path)))
