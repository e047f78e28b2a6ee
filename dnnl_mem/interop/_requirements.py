"""What the front ends require of an engine, and of the version of torch."""

from __future__ import annotations

import re

import dnnl_mem as dm


def require_engine(engine: object) -> None:
    if not isinstance(engine, dm.Engine):
        raise TypeError(f"engine must be an Engine, not {type(engine).__name__}")


def require_module(module: object) -> None:
    import torch  # The CuPy front end uses this module too.

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a Module, not {type(module).__name__}")


def cuda_index(engine: dm.Engine, pool: dm.Pool | None, user: str) -> int:
    """The number of the engine's CUDA device. Raises unless `user` can allocate from `pool` on it."""
    require_engine(engine)
    engine.allocate(0, pool=pool)  # This refuses a closed engine, a closed pool and another engine's pool.
    if engine.info.backend != "cuda":
        raise dm.UnsupportedError(f'{user} needs CUDA memory, not {engine.info.name}; use Engine("cuda")')
    return engine.native.device


def require_torch(oldest: str, user: str, *calls: str) -> None:
    """Raise if torch is older than `oldest`, or is a nightly build whose `torch._C` lacks one of `calls`."""
    import torch  # The CuPy front end uses this module too.

    if _release(torch.__version__) < _release(oldest) or not all(hasattr(torch._C, name) for name in calls):
        raise dm.UnsupportedError(
            f"{user} needs torch {oldest} or later, and this is {torch.__version__}; upgrade torch"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
