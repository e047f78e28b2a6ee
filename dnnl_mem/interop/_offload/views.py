"""A streamed block's tensors in a slot, and finding the tensors that still view the slot."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from dnnl_mem.interop._contents import has_bytes, no_modes
from dnnl_mem.interop._moving import Packed, arranged_in, over


class Views:
    """One block's tensors in one slot. Each has a torch storage of its own, which counts its users."""

    def __init__(self, packed: Packed, slot: torch.UntypedStorage) -> None:
        self.device = slot.device
        self.tensors = arranged_in(slot, packed)
        self.storages = [each.untyped_storage() for each in self.tensors]
        self._indices = {storage._cdata: at for at, storage in enumerate(self.storages)}

    def users(self) -> list[int]:
        return list(map(torch._C._storage_Use_Count, self._indices))

    def index_of(self, tensor: torch.Tensor) -> int | None:
        """Which of these the tensor is a view of, if any."""
        return self._indices.get(tensor.untyped_storage()._cdata) if has_bytes(tensor) else None

    def move_out(
        self, tensors: Iterable[torch.Tensor], storage_for: Callable[[int], torch.UntypedStorage]
    ) -> list[tuple[torch.Tensor, int]]:
        """Rebind those of the tensors that view the slot to other storages. Give each, with its index."""
        own, moved = set(map(id, self.tensors)), []
        with no_modes():
            for tensor in [each for found in tensors for each in (found, found._base) if each is not None]:
                if id(tensor) not in own and (at := self.index_of(tensor)) is not None:
                    tensor.data = same_view(storage_for(at), tensor)
                    moved.append((tensor, at))
        return moved


def own_bytes(tensor: torch.Tensor, nbytes: int) -> torch.UntypedStorage:
    """A storage that begins with the tensor, as its storage in a slot does."""
    start = tensor.storage_offset() * tensor.itemsize
    return tensor.untyped_storage()[start : start + nbytes]


def same_view(storage: torch.UntypedStorage, tensor: torch.Tensor) -> torch.Tensor:
    return over(storage, tensor.storage_offset() * tensor.itemsize, tensor)
