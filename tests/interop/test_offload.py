"""`offload` on small modules: each gives the resident module's results, to the bit, or raises."""

import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import dnnl_mem as dm
from tests.interop.offloading import (
    WIDTH,
    Block,
    Pair,
    Stack,
    interop,
    nn,
    on_each_device,
    same,
    torch,
)
from tests.stress.test_interrupts import interrupt, on_another_thread

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("one_torch_thread"), on_each_device]


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("host_limit", [None, 20_000, 0])
def test_blocks_in_any_order(device, share, host_limit):
    sizes = iter([64, 16, 200, 64, 8, 128])
    pair = Pair(Stack(lambda: Block(next(sizes))), device, share, host_limit=host_limit)
    for order in (None, [5, 4, 3, 2, 1, 0], [0, 2, 5], [], [1, 1, 2, 1, 3, 3, 0, 5, 1], None):
        pair.check(lambda module, order=order: module(pair.x, order))


def through_submodules(blocks, x):
    for block in blocks:
        x = block.down(block.up(x) + blocks[2].up(x))
    return x


def test_blocks_that_are_called_through_their_submodules_or_alone(device):
    pair = Pair(Stack(), device, 0)
    pair.check(lambda module: module(pair.x, through_submodules))
    pair.check(lambda module: module.blocks[3](pair.x))
    pair.check(lambda module: module.blocks[4].up(pair.x))
    pair.check(lambda module: module.forward(pair.x))


def test_the_default_blocks_are_the_members_of_the_outermost_repeated_lists(device):
    stages = nn.ModuleList([nn.Sequential(Block(), Block()), Block(8)])
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Stack(count=3), nn.Sequential(Block(), nn.Tanh(), Block()))
    model[1].stages, model[1].alone = stages, nn.ModuleList([Block()])
    pair = Pair(model, device, 0)
    pair.check()
    assert "from 7 of 7 blocks" in repr(pair.handle)
    assert not [name for name in pair.streamed() if "alone" in name or name.startswith("0")]


def test_a_list_of_small_tables_that_their_parent_reads_stays_resident(device):
    model = Stack()
    model.tables = nn.ModuleList(nn.Embedding(1, WIDTH) for _ in range(4))
    pair = Pair(model, device, 0)
    pair.check(lambda module: module(pair.x, lambda blocks, x: blocks[3](x + module.tables[2].weight)))
    assert not [name for name in pair.streamed() if "tables" in name]


def test_only_the_named_blocks_are_streamed(device):
    model = Stack()
    pair = Pair(model, device, 0, blocks=[model.blocks[1].up, model.blocks[4], model.head])
    pair.check()
    assert {name[:8] for name in pair.streamed()} == {"blocks.1", "blocks.4", "head.wei", "head.bia"}
    assert "blocks.1.down.weight" not in pair.streamed()


def test_the_modules_first_parameter_shows_the_device(device):
    torch.manual_seed(0)
    pair = Pair(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(5))), device, 0)
    pair.check()
    assert set(pair.streamed()) == {
        f"{number}.{name}" for number in (1, 2, 3, 4) for name in ("weight", "bias")
    }


def test_tied_weights(device):
    model = Stack()
    blocks = model.blocks
    model.head.weight = model.stem.weight
    blocks[2].up.weight = blocks[1].up.weight
    blocks[3].gain = blocks[3].norm.weight
    blocks[4].down.weight.data = blocks[4].up.weight.data.t()
    blocks.append(blocks[5])
    resident = copy.deepcopy(model).to(device)
    resident.blocks[4].down.weight.data = resident.blocks[4].up.weight.data.t()
    pair = Pair(model, device, 0, resident=resident)
    pair.check()
    assert {"blocks.3.gain", "blocks.5.up.weight"} <= pair.streamed().keys()
    for module in pair:
        module.blocks[4].up.weight.data.mul_(2)
    pair.check()
    pair.handle.close()
    assert blocks[4].down.weight.data_ptr() == blocks[4].up.weight.data_ptr()
    assert blocks[2].up.weight is blocks[1].up.weight


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(WIDTH)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(WIDTH), persistent=False)

    def forward(self, x):
        self.calls += 1
        x, self.last = x + self.last, x[0].clone()
        return super().forward(self.statistics(x)) / self.calls


def writing(edit):
    class Writing(Block):
        def forward(self, x):
            edit(self)
            return super().forward(x)

    return Writing


class Listing(Block):
    def __init__(self):
        super().__init__()
        self.listed, self.row = [self.gain], self.up.weight.detach()[0]

    def forward(self, x):
        return super().forward(x) * self.listed[0]


class Sharing(Block):
    def forward(self, x):
        return super().forward(x), {"gain": self.gain, "row": self.down.weight[3, 5:]}


class Caching(Block):
    def forward(self, x):
        if not hasattr(self, "column"):
            self.column = self.gain[:, None]
        return super().forward(x) * self.column.t()


UPDATING = {
    "buffers": Counting,
    "in place": writing(lambda self: self.gain.mul_(0.9)),
    "through data": writing(lambda self: self.down.bias.data.neg_()),
    "new data": writing(lambda self: setattr(self.gain, "data", self.gain.data / 2)),
    "a new parameter": writing(lambda self: setattr(self, "gain", nn.Parameter(self.gain / 2))),
}


@pytest.mark.parametrize("block", UPDATING.values(), ids=UPDATING)
@pytest.mark.parametrize("host_limit", [None, 0])
def test_what_a_call_updates(device, block, host_limit):
    pair = Pair(Stack(block), device, 0.1, host_limit=host_limit)
    pair.check(lambda module: module(pair.x, [0, 1, 2, 3, 3, 4, 5, 1]), times=3, watch=False)
    assert same(pair.ours.state_dict(), pair.resident.state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_write_through_data_that_only_a_later_call_makes(device, mode):
    def roll(module, _):
        module.weight.data.copy_(module.weight.data.roll(4, 0))

    pair = Pair(Stack(), device, 0)
    pair.check()
    for module in pair:
        module.blocks[3].up.register_forward_pre_hook(roll)
    with mode():
        assert all(same(pair.ours(pair.x), pair.resident(pair.x)) for _ in range(2))
    assert same(pair.ours.state_dict(), pair.resident.state_dict())
    assert {type(each) for each in pair.ours.parameters()} == {nn.Parameter}


def test_a_block_that_edits_a_parameter_behind_its_modules_back_raises(device):
    pair = Pair(Stack(), device, 0)
    block = pair.ours.blocks[3]
    gain = block.gain
    with block.register_forward_pre_hook(lambda *_: gain.data.mul_(1) is None or None):
        with pytest.raises(dm.UnsupportedError, match="did not get from its module"):
            pair.ours(pair.x)
    pair.check()


@pytest.mark.parametrize("made_in", [torch.no_grad, torch.inference_mode])
def test_a_parent_that_edits_its_blocks_during_a_call(device, made_in):
    def editing(blocks, x):
        for block in blocks:
            block.up.weight.mul_(2)
            block.gain.data.add_(1)
            x = block(x)
            block.down.weight.data.mul_(0.5)
        return x

    with made_in():
        pair = Pair(Stack(), device, resident=Stack())
        pair.check(lambda module: module(pair.x, editing))


def test_weights_that_a_block_also_holds_elsewhere_stay_resident(device):
    pair = Pair(Stack(Listing), device, 0)
    pair.check()
    assert {name.split(".")[2] for name in pair.streamed()} == {"norm", "down"}
    assert all(block.row.data_ptr() == block.up.weight.data_ptr() for block in pair.ours.blocks)


def test_views_of_weights_that_outlive_their_blocks_call(device):
    def collecting(blocks, x):
        given, seen = [], []
        for block in blocks:
            with block.down.register_forward_pre_hook(lambda module, _: seen.append(module.bias.detach())):
                block.down(block.up(x))
            x, views = block(x)
            given.append(views)
        return x, given, seen

    pair = Pair(Stack(Sharing, 4), device, 0)
    pair.check(lambda module: module(pair.x, collecting))


def test_a_view_that_a_block_keeps_goes_on_following_its_weight(device):
    pair = Pair(Stack(Caching), device, 0.2)
    assert "blocks.3.gain" in pair.streamed()
    first = pair.check(lambda module: module(pair.x, [0, 3, 4, 5, 3]), times=1)
    for module in pair:
        module.blocks[3].gain.data.mul_(2)
    assert not same(pair.check(lambda module: module(pair.x, [0, 3, 4, 5, 3])), first)
    assert "blocks.3.gain" not in pair.streamed()


def test_a_view_that_was_taken_in_a_call_that_raised(device):
    pair, seen = Pair(Stack(), device, 0), []
    with pair.ours.blocks[2].register_forward_hook(
        lambda block, *_: seen.append(block.gain.detach()) or 1 / 0
    ):
        with pytest.raises(ZeroDivisionError):
            pair.ours(pair.x)
    pair.check()
    assert same(seen, [pair.resident.blocks[2].gain])


def test_a_view_that_cannot_be_found_raises(device):
    model, hidden = Stack(), []

    @torch.enable_grad()
    def record(block, *_):
        hidden.append(block.up(pair.x.clone().requires_grad_()))

    model.blocks[2].register_forward_hook(record)
    pair = Pair(model, device, 0)
    with torch.no_grad(), pytest.raises(dm.UnsupportedError, match=r"keeps a view of blocks\.2\.up\.weight"):
        model(pair.x)
    pair.check(lambda module: module(pair.x, [0, 1, 3, 4]))


class Marked(nn.Parameter):
    def halved(self):
        return self / 2


class Odd(Block):
    def __init__(self):
        super().__init__()
        self.gain, self.empty = Marked(self.gain.data), nn.Parameter(torch.empty(0))
        self.gain.power = 2
        self.strided = nn.Parameter(torch.rand(WIDTH, 2 * WIDTH).t().contiguous().t()[:, :WIDTH])
        self.count, self.flags = (
            nn.Parameter(each, False) for each in (torch.tensor(3), torch.rand(WIDTH) > 0.5)
        )
        self.up = nn.utils.parametrizations.weight_norm(self.up)
        self.down = nn.utils.spectral_norm(self.down)
        self.norm = torch.jit.script(self.norm)

    def forward(self, x):
        x = super().forward(x) @ self.strided * self.flags / self.count
        return x * self.gain.halved() ** self.gain.power + self.empty.sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_parameters_of_every_sort(device):
    pair = Pair(Stack(Odd), device, 0, resident=Stack(Odd))
    with torch.no_grad():
        assert all(same(pair.ours(pair.x), pair.resident(pair.x)) for _ in range(2))
    assert same(pair.ours(pair.x), pair.resident(pair.x))
    assert {"blocks.3.gain", "blocks.3.strided", "blocks.3.up.bias"} <= pair.streamed().keys()


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH)
        self.register_buffer("links", torch.eye(4).to_sparse())

    def forward(self, x):
        self.rnn.flatten_parameters()
        return super().forward(self.links @ self.rnn(x)[0])


def test_what_cannot_be_streamed_stays_resident(device):
    pair = Pair(Stack(Recurrent, 4), device, 0)
    block = pair.ours.blocks[2]
    address = block.up.weight.data_ptr()
    with torch.no_grad():
        assert all(same(pair.ours(pair.x), pair.resident(pair.x)) for _ in range(2))
    assert (block.rnn.weight_ih_l0.device.type, block.links.device.type) == (device, device)
    assert block.up.weight.data_ptr() == address and not pair.is_on_the_device(block.up.weight)
    pair.handle.close()
    assert block.rnn.weight_ih_l0.is_cpu and block.links.is_cpu


EDITS = {
    "in place": lambda block: block.up.weight.mul_(1.5),
    "through data": lambda block: block.up.weight.data.mul_(1.5),
    "new data": lambda block: setattr(block.up.weight, "data", block.up.weight.data * 1.5),
    "another layout": lambda block: setattr(block.gain, "data", block.gain.data[:1]),
    "a new parameter": lambda block: setattr(block.up, "bias", nn.Parameter(block.up.bias + 1)),
    "a new submodule": lambda block: setattr(block, "norm", nn.Sequential(block.norm, nn.Tanh())),
    "a removed parameter": lambda block: setattr(block.down, "bias", None),
    "load_state_dict": lambda block: block.load_state_dict({k: v * 2 for k, v in block.state_dict().items()}),
    "assign": lambda block: block.load_state_dict(
        {k: v * 2 for k, v in block.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("host_limit", [None, 0])
def test_an_edit_is_seen_by_the_next_call_and_not_by_the_last(device, edit, host_limit):
    pair = Pair(Stack(), device, host_limit=host_limit)
    first = pair.check()
    with torch.no_grad():
        expected = pair.resident(pair.x)
        if device == "cuda":
            torch.cuda._sleep(100_000_000)
        last = pair.ours(pair.x)
        for module in pair:
            for block in module.blocks:
                edit(block)
    assert same(last, expected) and not same(pair.check(), first)
    assert same(pair.ours.state_dict(), pair.resident.state_dict())


def test_data_that_is_swapped_out_and_back_keeps_its_values(device):
    pair = Pair(Stack(), device)
    first, kept = pair.check(), [each.data for each in pair.ours.parameters()]
    for each in pair.ours.parameters():
        each.data = torch.ones_like(each)
    assert not same(pair.ours(pair.x), first)
    for each, old in zip(pair.ours.parameters(), kept, strict=True):
        each.data = old
    assert same(pair.ours(pair.x), first)


@pytest.mark.parametrize("name", ["blocks.3", "head"])
def test_an_edit_moves_only_the_block_that_it_touches(device, name):
    pair = Pair(Stack(), device)
    weight = next(pair.ours.get_submodule(name).parameters())
    earlier = {path: each for path, each in pair.ours.state_dict().items() if name not in path}
    weight.data = weight.data.clone()
    pair.check()
    assert all(pair.ours.get_parameter(path).data_ptr() == earlier[path].data_ptr() for path in earlier)


def test_moving_or_casting_the_module_is_undone_by_its_next_call(device):
    pair = Pair(Stack(), device)
    for move in (lambda module: module.to(device), lambda module: module.cpu()):
        move(pair.ours)
        pair.check()
    pair.check(lambda module: module.half().float()(pair.x))


def test_state_saving_and_loading_between_calls(device, tmp_path):
    pair = Pair(Stack(Counting).eval(), device, host_limit=40_000)
    pair.check()
    interop.save_module(pair.ours, pair.engine, tmp_path / "model.safetensors")
    torch.save(pair.ours, pickled := io.BytesIO())
    saved, copied = copy.deepcopy(pair.resident.state_dict()), copy.deepcopy(pair.ours)
    doubled = {name: tensor * 2 for name, tensor in saved.items()}
    for source in (doubled, tmp_path / "model.safetensors"):
        assert not same(pair.ours.state_dict(), doubled if source is doubled else saved)
        for module in pair:
            interop.load_module(module, pair.engine, source)
        assert same(pair.ours.state_dict(), doubled if source is doubled else saved)
        pair.check()
    for plain in (copied, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert same(plain.state_dict(), saved)
        assert plain.double().float() is plain and b"dnnl_mem" not in pickled.getvalue()
        assert plain.cpu()(pair.x.cpu()).isfinite().all()


def test_a_deep_copy_of_a_parametrized_layer_has_its_own_weights(device):
    model = Stack()
    nn.utils.parametrizations.weight_norm(model.blocks[3].up)
    pair = Pair(model, device, 0)
    copied = copy.deepcopy(model).to(device)
    model.blocks[3].up.bias.data.add_(1)
    assert same(copied(pair.x), pair.resident(pair.x))


def test_a_call_that_raises_leaves_the_module_sound(device):
    pair = Pair(Stack(), device)
    parameters = list(pair.ours.parameters())
    with pair.ours.blocks[3].down.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        pair.ours(pair.x)
    assert list(map(id, pair.ours.parameters())) == list(map(id, parameters))
    pair.check()


@pytest.mark.parametrize("rebinds", [False, True], ids=["a call", "a call that places the module again"])
def test_ctrl_c_at_any_point_leaves_the_module_sound(device, rebinds):
    pair = Pair(Stack(count=4), device, 0.6)
    parameters, expected = list(pair.ours.parameters()), pair.check()

    def call():
        for parameter in parameters[:: len(parameters) // 3] if rebinds else ():
            parameter.data = parameter.data.clone()
        # The modes that the interrupted code had entered end with its thread.
        with torch.no_grad():
            pair.ours(pair.x)

    places = interrupt(call, 0)
    first_visits = {place: at for at, place in reversed(list(enumerate(places, 1))) if "interop" in place}
    for point in sorted(first_visits.values())[:: 5 if rebinds else 1]:
        on_another_thread(lambda point=point: interrupt(call, point))
        assert list(map(id, pair.ours.parameters())) == list(map(id, parameters)), places[point - 1]
        assert same(pair.ours.state_dict(), pair.resident.state_dict()), places[point - 1]
        with torch.no_grad():
            assert same(pair.ours(pair.x), expected), places[point - 1]
    pair.check()


def test_calls_from_several_threads_take_turns(device):
    pair = Pair(Stack(), device, 0.2)
    calls = [
        lambda module: module(pair.x),
        lambda module: module(pair.x * 2, [5, 3, 1]),
        lambda module: module.blocks[3].up(pair.x),
    ]
    expected = [call(pair.resident) for call in calls]
    torch.cpu.synchronize() if device == "cpu" else torch.cuda.synchronize()

    def repeat(call, result):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return all(same(call(pair.ours), result) for _ in range(40))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(repeat, calls, expected))


def test_modes_of_torch(device):
    with torch.inference_mode():
        model = Stack(UPDATING["in place"])
        pair = Pair(model, device, resident=Stack(UPDATING["in place"]))
        pair.check()
        assert same(model.state_dict(), pair.resident.state_dict())
    pair = Pair(Stack(), device)
    with torch.inference_mode():
        pair.check()
    with torch.autocast(device, torch.bfloat16), torch.device(device):
        pair.check()
        assert same(pair.ours(pair.x), pair.resident(pair.x)) and torch.is_autocast_cache_enabled()


def test_models_take_turns_on_the_device(device):
    first, second = Pair(Stack(Counting), device), Pair(Stack(count=4), device)
    for _ in range(2):
        for awake, asleep in ((first, second), (second, first)):
            asleep.pool.sleep()
            awake.pool.wake()
            awake.check()
            assert asleep.pool.stats().reserved == 0
            for refused in (
                asleep.ours,
                asleep.ours.forward,
                asleep.ours.blocks[3],
                lambda _, asleep=asleep: asleep.handle.close(),
            ):
                with pytest.raises(dm.InvalidArgumentError, match="asleep"):
                    refused(asleep.x)


def test_a_discarding_sleep_loses_only_what_a_checkpoint_restores(device):
    pair = Pair(Stack(Counting), device)
    pair.check()
    pair.pool.sleep(keep=False)
    pair.pool.wake()
    interop.load_module(pair.ours, pair.engine, pair.resident.state_dict())
    pair.check()


def test_a_sleep_waits_for_another_threads_call(device):
    pair = Pair(Stack(), device)
    sleeper = threading.Thread(target=pair.pool.sleep)

    def sleep_meanwhile(*_):
        sleeper.start()
        sleeper.join(0.2)

    with pair.ours.blocks[2].register_forward_hook(sleep_meanwhile), torch.no_grad():
        assert same(pair.ours(pair.x), pair.resident(pair.x))
    sleeper.join()
    assert pair.pool.asleep


def test_close_leaves_an_ordinary_cpu_module_with_its_present_values(device):
    pair = Pair(Stack(Counting), device, host_limit=40_000)
    model, attributes = pair.ours, [set(vars(each)) for each in pair.resident.modules()]
    with pair.handle:
        pair.check()
    pair.handle.close()
    assert "closed" in repr(pair.handle) and pair.handle.streamed_bytes == 0
    assert pair.pool.stats().reserved == pair.engine.stats("host").requested == 0
    assert all(each.is_cpu and each.untyped_storage().resizable() for each in model.state_dict().values())
    assert [set(vars(each)) for each in model.modules()] == attributes
    with torch.no_grad():
        assert same(model(pair.x.cpu()), pair.resident.cpu()(pair.x.cpu()))
    Pair(model, device).check()


def test_close_is_refused_within_a_call(device):
    pair = Pair(Stack(), device)
    with pair.ours.stem.register_forward_hook(lambda *_: pair.handle.close()):
        with pytest.raises(dm.InvalidArgumentError, match="within a call"):
            pair.ours(pair.x)
    pair.check()


def test_the_module_keeps_the_memory_and_the_handle_need_not_be_kept(device):
    pair = Pair(Stack(), device)
    model, resident, x, engine, pool = *pair, pair.x, pair.engine, pair.pool
    del pair
    pool.close()
    engine.close()
    gc.collect()
    assert same(model(x), resident(x))
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None and pool.stats().requested == engine.stats("host").requested == 0
