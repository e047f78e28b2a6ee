"""What `offload` takes of the device and of the host, and what it refuses."""

import re

import pytest

import dnnl_mem as dm
from dnnl_mem.interop._offload import host_memory
from tests.interop.offloading import (
    WIDTH,
    Block,
    Pair,
    Stack,
    interop,
    least_budget,
    nn,
    on_each_device,
    same,
    torch,
    total_bytes,
)
from tests.support import require

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("one_torch_thread")]


def addresses(module):
    return [(each.device, each.data_ptr()) for each in module.parameters() if not each.is_meta]


def pinned_bytes(handle):
    return int(re.search(r"([\d,]+) pinned", repr(handle))[1].replace(",", ""))


@on_each_device
def test_a_budget_that_is_too_small_names_the_least_that_works(device):
    model, (engine, _) = Stack(), interop.attach(device)
    before, least = addresses(model), least_budget(model, engine)
    with pytest.raises(dm.InvalidArgumentError, match=f"least that works is {least}"):
        interop.offload(model, engine, budget=least - 1)
    assert addresses(model) == before and engine.stats().requested == 0
    pair = Pair(model, device, 0)
    pair.check()
    assert pair.pool.stats().requested == pair.budget == least < total_bytes(model) / 3


@on_each_device
@pytest.mark.parametrize("model", [Stack, Block])
def test_a_budget_that_holds_everything_streams_nothing(device, model):
    pair = Pair(model(), device, 1)
    assert pair.budget == total_bytes(pair.ours) == pair.handle.resident_bytes
    assert pair.handle.streamed_bytes == pinned_bytes(pair.handle) == 0 and not pair.streamed()
    assert same(pair.ours(pair.x), pair.resident(pair.x))


def test_a_module_with_no_weights():
    with interop.offload(model := nn.Tanh(), dm.Engine("cpu"), budget=0) as handle:
        assert (handle.resident_bytes, handle.streamed_bytes, model(torch.zeros(1))) == (0, 0, 0)


@on_each_device
def test_only_what_is_streamed_is_pinned_at_its_size(device):
    pair = Pair(Stack(lambda: Block(4096), 8), device)
    handle, streamed = pair.handle, sum(each.nbytes for each in pair.streamed().values())
    assert (
        handle.streamed_bytes
        == streamed
        == pinned_bytes(handle)
        == total_bytes(pair.ours) - handle.resident_bytes
    )
    assert f"{handle.resident_bytes:,} bytes resident, {streamed:,} streamed from 7 of 8 blocks" in repr(
        handle
    )
    on_the_device = sum(pool.stats("host").reserved for pool in (pair.pool, pair.engine.default_pool))
    assert streamed <= pair.engine.stats("host").reserved - on_the_device < 1.01 * streamed
    assert device == "cpu" or all(each.is_pinned() for each in pair.streamed().values())


def mapped_from(path, model):
    safetensors = require("safetensors.torch")
    safetensors.save_file(model.state_dict(), path)
    model.load_state_dict(safetensors.load_file(path), assign=True)
    return model


@on_each_device
@pytest.mark.parametrize("limited_by", ["host_limit", "the host"])
def test_blocks_past_the_limit_stay_in_their_file(device, limited_by, tmp_path, monkeypatch):
    model, limit = mapped_from(tmp_path / "model.safetensors", Stack()), 45_000
    before = {name: each.data_ptr() for name, each in model.named_parameters()}
    spare = iter([limit, limit, *[0] * 10])
    monkeypatch.setattr(host_memory, "spare_bytes", spare.__next__)
    pair = Pair(model, device, 0, host_limit=limit if limited_by == "host_limit" else None)
    pair.check()
    unmoved = {name for name, each in model.named_parameters() if each.data_ptr() == before[name]}
    assert unmoved == {name for name in before if re.match(r"blocks\.[2-5]", name)}
    assert pinned_bytes(pair.handle) == 2 * total_bytes(Block()) <= limit


@on_each_device
def test_a_module_that_starts_on_the_device(device):
    pair = Pair(Stack().to(device), device, host_limit=20_000)
    pair.check()
    assert all(each.is_cpu for each in pair.streamed().values())


@on_each_device
def test_a_device_that_is_too_full_leaves_the_module_unchanged(device):
    model, (engine, _) = Stack(), interop.attach(device)
    before, pool = addresses(model), dm.Pool(engine, limit=40_000)
    with pytest.raises(dm.OutOfMemoryError):
        interop.offload(model, engine, budget=80_000, pool=pool)
    assert addresses(model) == before and pool.stats().requested == 0
    Pair(model, device).check()


@on_each_device
def test_a_module_that_outgrows_its_budget_raises_until_it_fits_again(device):
    pair = Pair(Stack(), device, 0)
    pair.ours.blocks.append(Block(256))
    with pytest.raises(dm.InvalidArgumentError, match="now that the module has changed"):
        pair.ours(pair.x)
    del pair.ours.blocks[-1]
    pair.check()


class Quantizing(nn.Parameter):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs).round()


@pytest.mark.gpu
def test_a_tensor_with_its_own_way_to_move_is_refused():
    model = Stack()
    model.blocks[2].gain = Quantizing(model.blocks[2].gain.data)
    before = addresses(model)
    with pytest.raises(dm.InvalidArgumentError, match=r"blocks\.2\.gain is a Quantizing"):
        interop.offload(model, interop.attach("cuda")[0], budget=80_000)
    assert addresses(model) == before


@pytest.mark.parametrize("layer", [lambda: nn.LazyLinear(4), lambda: nn.Linear(4, 4, device="meta")])
def test_a_module_with_no_data_is_refused(layer):
    model = Stack()
    before = addresses(model)
    model.blocks[3].more = layer()
    with pytest.raises(dm.InvalidArgumentError, match=r"blocks\.3\.more\.weight has no data"):
        interop.offload(model, dm.Engine("cpu"), budget=80_000)
    del model.blocks[3].more
    assert addresses(model) == before


def test_a_module_belongs_to_one_offload():
    pair = Pair(Stack(), "cpu")
    for module in (pair.ours.head, nn.Sequential(pair.ours)):
        with pytest.raises(dm.InvalidArgumentError, match="belongs to <Offload of Stack"):
            interop.offload(module, pair.engine, budget=1 << 20)
    pair.check()


def test_two_offloaded_modules_may_share_a_submodule_that_has_no_tensors():
    activation = nn.SiLU()
    pairs = [Pair(Stack(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), activation)), "cpu") for _ in range(2)]
    pairs[0].check()
    pairs[0].handle.close()
    pairs[1].check()


@on_each_device
def test_offloading_a_module_again_changes_its_budget(device):
    first = Pair(Stack(), device, 0)
    least_budget(first.ours, first.engine)
    first.check()
    second = Pair(first.ours, device, 0.8, resident=first.resident)
    second.check()
    assert "closed" in repr(first.handle) and first.pool.stats().reserved == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "move",
    [
        lambda module: module.cuda(),
        lambda module: nn.Sequential(module).to("cuda", torch.float32)[0],
        lambda module: module.to("cuda", torch.float16).float(),
    ],
)
def test_moving_the_module_to_its_device_keeps_to_the_budget(move):
    pair = Pair(Stack(lambda: Block(4096), 12), "cuda", 0.1)
    pair.check()
    move(pair.resident)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert move(pair.ours) is pair.ours
    assert torch.cuda.max_memory_allocated() - before < total_bytes(pair.ours) / 2
    pair.check()
    pair.ours.cpu().cuda()
    assert pair.is_on_the_device(pair.ours.stem.weight) and pair.streamed()


BAD_ARGUMENTS = [
    ({"module": {}}, TypeError, "module must be a Module"),
    ({"engine": "cpu"}, TypeError, "engine must be an Engine"),
    ({"engine": dm.Engine("sim")}, dm.UnsupportedError, "cannot use device memory"),
    ({"budget": 8e4}, TypeError, "whole number of bytes"),
    ({"budget": "8GiB"}, TypeError, "whole number of bytes"),
    ({"budget": True}, TypeError, "whole number of bytes"),
    ({"budget": -1}, dm.InvalidArgumentError, "budget must not be negative"),
    ({"host_limit": -1}, dm.InvalidArgumentError, "host_limit must not be negative"),
    ({"blocks": "blocks"}, TypeError, "a list of submodules"),
    ({"blocks": ["blocks.0"]}, TypeError, "get_submodule"),
    ({"blocks": [nn.Linear(WIDTH, WIDTH)]}, dm.InvalidArgumentError, "no submodule"),
    ({"blocks": []}, dm.InvalidArgumentError, "too small"),
    ({"pool": dm.Pool(dm.Engine("cpu"))}, dm.InvalidArgumentError, "another engine"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = Stack()
    before = addresses(model)
    with pytest.raises(error, match=message):
        interop.offload(**{"module": model, "engine": dm.Engine("cpu"), "budget": 80_000} | arguments)
    assert addresses(model) == before
