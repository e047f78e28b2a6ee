"""Train with all parameters and buffers in one storage, step for step equal to plain PyTorch.

Usage: python examples/training.py
"""

import copy

import numpy as np
import torch
from torch import nn

from dnnl_mem.interop.torch import attach, flatten_module


def train(model, inputs, steps=20):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 32))
    plain[3].weight = plain[0].weight
    ours = copy.deepcopy(plain)

    engine, _ = attach()
    storage, views = flatten_module(ours, engine)
    device = ours[0].weight.device
    inputs = torch.randn(128, 32, device=device)

    losses = train(ours, inputs)
    assert losses == train(plain.to(device), inputs)
    for name, expected in plain.state_dict().items():
        np.testing.assert_array_equal(views[name].download(), expected.cpu())
    print(
        f"{engine.info.name}: loss {losses[0]:.3f} to {losses[-1]:.3f} in one storage of {storage.nbytes:,} "
        "bytes; every loss and weight equals plain PyTorch's"
    )


if __name__ == "__main__":
    main()
