"""`flatten_module` and the state that is in no checkpoint: it survives a sleep, and is never left behind."""

import copy
import functools
import importlib
import types

import pytest

import dnnl_mem as dm
from tests.interop.helpers import assert_inside
from tests.interop.test_flatten import MODULES, assert_equal
from tests.support import require, run_python

torch = require("torch")
interop = importlib.import_module("dnnl_mem.interop.torch")
nn = torch.nn
pytestmark = pytest.mark.frameworks


def flatten_and_discard(module, engine=None):
    """With `zero_init`, so that every byte which is discarded shows."""
    pool = dm.Pool(engine or dm.Engine("cpu"), zero_init=True)
    storage, views = interop.flatten_module(module, pool.engine, pool=pool)
    pool.sleep(keep=False)
    pool.wake()
    assert_inside(module, storage)
    return views


def test_buffers_that_are_not_persistent_survive_and_weights_do_not():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[0].register_buffer("frequencies", torch.arange(5000.0), persistent=False)
    module[1].register_buffer("transposed", module[1].weight.data.T, persistent=False)
    module.register_buffer("mean", torch.ones(3))
    views = flatten_and_discard(module)
    assert_equal(module[0].frequencies, torch.arange(5000.0))
    assert views["0.frequencies"].download()[-1] == 4999
    assert not any(tensor.any() for tensor in module.state_dict().values())


def test_of_a_shared_storage_all_survives_but_the_saved_tensors():
    module, flat = nn.Module(), torch.arange(1.0, 13)
    module.weight = nn.Parameter(flat[2:6].view(2, 2).T)
    module.register_buffer("even", flat[8::2])
    module.register_buffer("odd", flat[9::2], persistent=False)
    module.head = flat[:3]
    flatten_and_discard(module)
    # cuDNN reads the biases that an RNN lacks from such bytes, which are in no tensor.
    whole = torch.empty(0).set_(module.head.untyped_storage())
    assert whole.tolist() == [1, 2, 0, 0, 0, 0, 7, 8, 9, 10, 11, 12]


class SavesNothing(nn.Linear):
    def _save_to_state_dict(self, *arguments):
        pass


class SavesNoChild(nn.Sequential):
    def state_dict(self, *arguments, **options):
        return {}


def with_a_hook():
    module = nn.Sequential(nn.Linear(4, 4))
    module.register_state_dict_post_hook(lambda _, state, *__: state.clear())
    return module


def with_a_patch():
    module = nn.Linear(4, 4)
    module.state_dict = dict
    return module


@pytest.mark.parametrize(
    "build", [lambda: SavesNothing(4, 4), lambda: SavesNoChild(nn.Linear(4, 4)), with_a_hook, with_a_patch]
)
def test_what_a_module_leaves_out_of_its_state_dict_survives(build):
    module = build()
    assert module.state_dict() == {}
    expected = module(torch.eye(4))
    flatten_and_discard(module)
    assert_equal(module(torch.eye(4)), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in MODULES if name != "compiled"])
def test_a_reload_makes_a_module_whole(name):
    module, inputs = MODULES[name]().eval(), torch.randn(2, 4, 8)
    expected, state = module(inputs), copy.deepcopy(module.state_dict())
    flatten_and_discard(module)
    module.load_state_dict(state)
    torch.testing.assert_close(module(inputs), expected)


class MovesItsScales(nn.Parameter):
    def to(self, *arguments, **options):
        self.state.scales = self.state.scales.to(*arguments, **options)
        return super().to(*arguments, **options)


class CatchesTo(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, classes, args=(), kwargs=None):
        if function is torch.Tensor.to:
            args[0].state.scales = args[0].state.scales.to(*args[1:])
        return super().__torch_function__(function, classes, args, kwargs or {})


class Scaled(nn.Linear):
    def __init__(self, parameter):
        super().__init__(4, 4)
        self.weight = parameter(self.weight.data)
        self.weight.state = types.SimpleNamespace(scales=torch.arange(4.0))

    def forward(self, inputs):
        return super().forward(inputs) * self.weight.state.scales


class MovesItsChildsTable(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        self[0].table = torch.arange(4.0)

    def _apply(self, function, recurse=True):
        self[0].table = function(self[0].table)
        return super()._apply(function, recurse)

    def forward(self, inputs):
        return super().forward(inputs) + self[0].table


class RemembersItsDevice(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.device = torch.device("cpu")

    def to(self, device):
        self.device = torch.device(device)
        return super().to(device)

    def forward(self, inputs):
        return super().forward(inputs.to(self.device))


MOVING_THEMSELVES = {
    "MovesItsScales": lambda: Scaled(MovesItsScales),
    "CatchesTo": lambda: Scaled(CatchesTo),
    "MovesItsChildsTable": lambda: nn.Sequential(MovesItsChildsTable()),
    "RemembersItsDevice": RemembersItsDevice,
}


class ReachedTheCopy(Exception):
    pass


@pytest.fixture
def flatten_elsewhere(monkeypatch):
    """torch's meta device stands for another, as far as the first copy."""

    def stop(*_):
        raise ReachedTheCopy

    elsewhere = torch.UntypedStorage(0, device="meta")
    monkeypatch.setattr("dnnl_mem.interop._flatten.as_torch_storage", lambda *_: elsewhere)
    monkeypatch.setattr("dnnl_mem.interop._flatten.copy_bytes", stop)
    return lambda module: interop.flatten_module(module, dm.Engine("cpu"))


@pytest.mark.parametrize("name", MOVING_THEMSELVES)
def test_a_change_of_device_that_needs_the_modules_own_code_is_refused(flatten_elsewhere, name):
    with pytest.raises(dm.InvalidArgumentError, match=rf"is a {name},.*module\.to\('meta'\) first"):
        flatten_elsewhere(MOVING_THEMSELVES[name]())


@pytest.mark.parametrize("name", MOVING_THEMSELVES)
def test_such_a_module_is_taken_on_its_own_device(name):
    module = MOVING_THEMSELVES[name]()
    expected = module(torch.eye(4))
    assert_inside(module, interop.flatten_module(module, dm.Engine("cpu"))[0])
    assert_equal(module(torch.eye(4)), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_code_that_moves_nothing_more_is_no_reason_to_refuse(flatten_elsewhere):
    class OnlyPassesOn(nn.Linear):
        def _apply(self, *arguments):
            return super()._apply(*arguments)

    class AsInTransformers(nn.Sequential):
        @functools.wraps(nn.Module.to)
        def to(self, *arguments):
            return super().to(*arguments)

    others = [build() for name, build in MODULES.items() if name != "compiled"]
    with pytest.raises(ReachedTheCopy):
        flatten_elsewhere(AsInTransformers(OnlyPassesOn(4, 4), Scaled(nn.Parameter), *others))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MOVING_THEMSELVES)
def test_on_a_gpu_it_is_refused_unchanged_and_the_remedy_works(name):
    module, engine = MOVING_THEMSELVES[name](), dm.Engine("cuda")
    expected = module(torch.eye(4))
    with pytest.raises(dm.InvalidArgumentError, match=r"module\.to\('cuda:0'\) first"):
        interop.flatten_module(module, engine)
    assert_equal(module(torch.eye(4)), expected)
    assert_inside(module, interop.flatten_module(module.to("cuda:0"), engine)[0])
    torch.testing.assert_close(module(torch.eye(4, device="cuda")).cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("origin", ["cpu", "cuda"])
def test_on_a_gpu_an_rnn_with_no_biases_and_a_buffer_are_whole_after_a_reload(origin):
    module, inputs = nn.GRU(8, 6, bias=False).to(origin), torch.randn(2, 4, 8, device="cuda")
    module.register_buffer("table", torch.arange(9.0, device=origin), persistent=False)
    expected, state = copy.deepcopy(module).cuda()(inputs), copy.deepcopy(module.state_dict())
    flatten_and_discard(module, dm.Engine("cuda"))
    assert not module.weight_ih_l0.any()
    module.load_state_dict(state)
    torch.testing.assert_close(module(inputs), expected)
    assert module.table.tolist() == list(range(9))


@pytest.mark.slow
def test_a_torch_that_is_too_old_is_told_so_at_import():
    result = run_python("""
        import torch
        torch.__version__ = "2.4.1"
        del torch.cuda.MemPool
        import dnnl_mem.interop.torch
    """)
    assert "UnsupportedError: dnnl_mem.interop.torch needs torch 2.5 or later" in result.stderr
