"""A module beside its resident twin, on the CPU engine or on CUDA, and a small model to try that with."""

import copy
import importlib
import re

import pytest

import dnnl_mem as dm
from tests.support import require

torch = require("torch")
interop = importlib.import_module("dnnl_mem.interop.torch")
nn = torch.nn

WIDTH = 32
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Block(nn.Module):
    def __init__(self, hidden=64):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, hidden),
            nn.Linear(hidden, WIDTH),
        )

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    """`order` is a list of the blocks' numbers, or a function that calls them."""

    def __init__(self, block=Block, count=6):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, order=None):
        x = self.stem(x)
        if callable(order):
            return order(self.blocks, x)
        for number in range(len(self.blocks)) if order is None else order:
            x = self.blocks[number](x)
        return self.head(x)


def total_bytes(module):
    return sum(each.numel() * each.itemsize for each in [*module.parameters(), *module.buffers()])


def least_budget(module, engine, **options):
    # What `pytest.raises` gives would keep the module's present tensors until the collector ran.
    try:
        interop.offload(module, engine, budget=0, **options)
    except dm.InvalidArgumentError as refusal:
        return int(re.search(r"least that works is (\d+)", str(refusal))[1])
    pytest.fail("a budget of nothing was taken")


def same(ours, theirs):
    """Whether two results, or states, are the same to the bit."""
    leaves = [torch.utils._pytree.tree_leaves(each) for each in (ours, theirs)]
    pairs = [(a, b) for a, b in zip(*leaves, strict=True) if isinstance(b, torch.Tensor)]
    return bool(pairs) and all(a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


class Pair:
    """The budget lies this `share` of the way from the least that works to the whole module."""

    def __init__(self, module, device, share=0.4, *, resident=None, **options):
        self.device, (self.engine, _) = device, interop.attach(device)
        self.ours, self.resident = (
            module,
            (copy.deepcopy(module) if resident is None else resident).to(device),
        )
        self.pool = dm.Pool(self.engine, virtual_memory=True)
        least = least_budget(module, self.engine, **options)
        self.budget = least + int(share * max(0, total_bytes(module) - least))
        self.handle = interop.offload(module, self.engine, budget=self.budget, pool=self.pool, **options)
        self.x = torch.linspace(-1, 1, 4 * WIDTH, device=device).reshape(4, WIDTH)

    def __iter__(self):
        return iter((self.ours, self.resident))

    def is_on_the_device(self, tensor):
        """On the CPU engine, the pool stands for the device."""
        return self.engine.pointer_info(tensor.data_ptr()).pool is self.pool

    def streamed(self):
        return {name: each for name, each in self.ours.named_parameters() if not self.is_on_the_device(each)}

    def check(self, call=None, *, times=2, watch=True):
        """Both give the same, within the budget. With `watch`, each weight is in the pool as it is used."""

        def check_weights(module, _):
            if watch and id(module) in ours:
                plain = [each for each in module.parameters(False) if isinstance(each, nn.Parameter)]
                assert all(self.is_on_the_device(each) for each in plain if each.numel()), module

        call, ours = call or (lambda module: module(self.x)), set(map(id, self.ours.modules()))
        with nn.modules.module.register_module_forward_pre_hook(check_weights), torch.no_grad():
            for _ in range(times):
                results = []
                for module in self:
                    torch.manual_seed(1)
                    results.append(call(module))
                assert same(*results)
        assert self.handle.streamed_bytes > 0 and self.pool.stats().requested <= self.budget
        return results[0]
