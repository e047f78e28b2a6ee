"""Train, and checkpoint in the background. Kill it at any moment, and the same command resumes.

Usage: python examples/training.py [CHECKPOINT [STEPS]]

CHECKPOINT is a file, by default training.safetensors. Needs torch.
"""

import os
import sys

import torch
from torch import nn

import dnnl_mem as dm
from dnnl_mem.interop.torch import attach, flatten_module, load_module, save_module

SAVE_EVERY = 10


def save(path, engine, model, optimizer, step):
    """One file holds it all. With two, a kill between them would pair new weights with old moments."""
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"adamw.{index}.{key}": tensor for key, tensor in state.items()}
    return save_module(tensors, engine, path, metadata={"step": str(step)}, wait=False)


def resume(path, engine, model, optimizer):
    """Load what `save` wrote, and return its step."""

    def part(prefix):
        return {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}

    with dm.open_safetensors(path) as saved:
        load_module(model, engine, part("model."))
        state = {}
        for name, view in engine.load_safetensors(part("adamw.")).items():
            index, key = name.split(".")
            state.setdefault(int(index), {})[key] = torch.from_dlpack(view)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return int(saved.metadata["step"])


def main(path="training.safetensors", steps=200):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 32)
    )
    engine, _ = attach()
    flatten_module(model, engine)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    done = resume(path, engine, model, optimizer) if os.path.exists(path) else 0
    print(f"{engine.info.name}: starting after step {done}")

    saving = None
    for step in range(done + 1, int(steps) + 1):
        # The batch and the dropout follow from the step, so no generator's state needs saving.
        torch.manual_seed(step)
        inputs = torch.randn(128, 32, device=model[0].weight.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            if saving:
                saving.result()  # A full disk stops the run here.
            saving = save(path, engine, model, optimizer, step)
        print(f"step {step}: loss {loss.item()}", flush=True)
    if saving:
        saving.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
