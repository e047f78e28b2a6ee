"""Loading a peft adapter's own file, whose names peft itself is asked for.

Such a load needs `strict=False`, which would let a wrong adapter pass for a partial load. So here it is
held to the whole of the active adapter.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

import dnnl_mem as dm
from dnnl_mem.interop._tensors import some, uncompiled

# What `PeftModel` puts before the names, and an adapter's file has even if transformers loads it.
_PREFIX = "base_model.model."
_REMEDY = "load it with peft's load_adapter"


def adapter_targets(
    module: Any, live: Mapping[str, torch.Tensor], names: Collection[str], path: str | None
) -> dict[str, torch.Tensor]:
    """The active adapter's tensors by their names in its file, if `names` are those of such a file."""
    if "peft" not in sys.modules or not getattr(module, "peft_config", None):
        return {}
    active = module.active_adapters() if callable(module.active_adapters) else module.active_adapters
    state = {uncompiled(name): tensor for name, tensor in live.items()}
    ours = sys.modules["peft"].get_peft_model_state_dict(
        module, state, active[0], save_embedding_layers=False
    )
    identities = set(map(id, state.values()))
    prefixed = {_PREFIX + name.removeprefix(_PREFIX): tensor for name, tensor in ours.items()}
    targets = {name: tensor for name, tensor in prefixed.items() if id(tensor) in identities}
    if not any(name in targets and name not in live for name in names):
        return {}
    if len(active) > 1:
        raise dm.InvalidArgumentError(f"{some(active)} are all active; choose one with set_adapter first")
    if any(getattr(layer, "merged", None) is True for layer in module.modules()):
        raise dm.InvalidArgumentError("the adapter is merged into the weights; call unmerge_adapter first")
    missing = [name for name in prefixed if name not in names]
    extra = [name for name in names if name not in targets and name not in live]
    if missing or extra:
        raise dm.InvalidArgumentError(
            f"the adapter has other layers than {active[0]!r}, such as {some(missing or extra)}; {_REMEDY}"
        )
    if path is not None:
        _check_scaling(Path(path).expanduser(), module.peft_config[active[0]])
    return targets


def _check_scaling(path: Path, configuration: object) -> None:
    file = (path if path.is_dir() else path.parent) / "adapter_config.json"
    for key, theirs in (json.loads(file.read_bytes()) if file.exists() else {}).items():
        if ("alpha" in key or "rslora" in key) and (ours := getattr(configuration, key, theirs)) != theirs:
            raise dm.InvalidArgumentError(
                f"the adapter has {key}={theirs}, and the active one {ours}; {_REMEDY}"
            )
