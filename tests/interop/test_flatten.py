"""`flatten_module` on the CPU: a module comes out working as before, or is refused unchanged."""

import contextlib
import copy
import importlib
import io
import json
import pickle
import struct
import types
import warnings

import numpy as np
import pytest

import dnnl_mem as dm
from tests.helpers import live_bytes
from tests.interop.helpers import assert_inside, tensors_of
from tests.support import require

torch = require("torch")
safetensors = require("safetensors.torch")
interop = importlib.import_module("dnnl_mem.interop.torch")
nn = torch.nn
pytestmark = pytest.mark.frameworks


def flatten(module):
    return interop.flatten_module(module, dm.Engine("cpu"))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


def tangled_module():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Conv2d(2, 3, 2).bfloat16())
    module[3].to(memory_format=torch.channels_last)
    module[1].weight = module[0].weight
    module.transposed = nn.Parameter(module[0].weight.detach().T)
    module.register_buffer("odd_bytes", module[0].bias.detach().view(torch.uint8)[1:7])
    module.register_buffer("slice_of_large", torch.arange(100_000)[5:9], persistent=False)
    module.register_buffer("broadcast", torch.tensor([True]).expand(3, 3))
    module.register_buffer("empty", torch.empty(0, 3))
    module.register_buffer("absent", None)
    return module


def test_flattening_keeps_values_layouts_and_identities(engine):
    module, expected = tangled_module(), tensors_of(tangled_module())
    before = tensors_of(module)
    storage, views = interop.flatten_module(module, engine, "host")
    assert views.keys() == expected.keys()
    assert storage.nbytes < 16_384
    for name, tensor in tensors_of(module).items():
        assert tensor is before[name]
        torch.testing.assert_close(tensor, expected[name], rtol=0, atol=0, check_stride=True)
        assert torch.equal(torch.from_dlpack(views[name]), tensor)
        if tensor.numel():
            assert tensor.data_ptr() == views[name].storage.data_handle
            assert 0 <= tensor.data_ptr() - storage.data_handle < storage.nbytes


def test_flattening_keeps_every_sort_of_tie(engine):
    module = tangled_module()
    _, views = interop.flatten_module(module, engine, "host")
    with views["1.weight"].map() as weight, views["0.bias"].map() as bias:
        weight[2, 3], bias[:] = 42, 0
    assert module[1].weight is module[0].weight
    assert module[0].weight[2, 3] == module.transposed[3, 2] == 42
    assert not module.odd_bytes.any()


def test_the_module_alone_keeps_its_storage(engine):
    module = nn.Linear(4, 4)
    expected = copy.deepcopy(module)(torch.ones(4))
    interop.flatten_module(module, engine, "host")
    assert live_bytes(engine, "host") > 0
    assert torch.equal(module(torch.ones(4)), expected)


def test_a_module_with_nothing_to_move(engine):
    storage, views = interop.flatten_module(nn.ReLU(), engine)
    assert (storage.is_null, views) == (True, {})


def test_memory_that_torch_cannot_use_is_refused(sim_engine):
    module = nn.Linear(4, 4)
    address = module.weight.data_ptr()
    with pytest.raises(dm.UnsupportedError, match='kind="host"'):
        interop.flatten_module(module, sim_engine)
    assert module.weight.data_ptr() == address


class Wrapper(torch.Tensor):
    """As DTensor and quantized weights are: its values are in another tensor."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def without_storage():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


MISFITS = {
    "meta": lambda: torch.empty(2, device="meta"),
    "conjugate": lambda: torch.ones(2, dtype=torch.cfloat).conj(),
    "negative": lambda: torch.ones(2, dtype=torch.cfloat).conj().imag,
    "lazy": nn.UninitializedBuffer,
    "sparse": lambda: torch.eye(2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
    "mkldnn": lambda: torch.ones(2).to_mkldnn(),
    "wrapper": Wrapper,
    "zeros with no memory": lambda: torch._efficientzerotensor(4),
    "freed": without_storage,
    "bits": lambda: torch.empty(2, dtype=torch.bits8),
    "float4": lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_refused_module_is_unchanged(sim_engine, misfit):
    module = nn.Linear(4, 4)
    address = module.weight.data_ptr()
    with warnings.catch_warnings(action="ignore"):
        module.register_buffer("misfit", MISFITS[misfit]())
    with pytest.raises(dm.InvalidArgumentError, match="misfit"):
        interop.flatten_module(module, sim_engine, "host")
    assert module.weight.data_ptr() == address
    assert sim_engine.stats("host").reserved == 0


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match="module must be a Module, not dict"):
        flatten({})
    with pytest.raises(TypeError, match="engine must be an Engine, not str"):
        interop.flatten_module(nn.ReLU(), "cpu")


def test_an_interrupted_rebinding_is_undone():
    class Interrupting(nn.Parameter):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if interrupts:
                raise interrupts.pop()

    interrupts = []
    module = nn.Linear(4, 4)
    module.bias = Interrupting(torch.ones(4))
    addresses = [tensor.data_ptr() for tensor in module.parameters()]
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        flatten(module)
    assert [tensor.data_ptr() for tensor in module.parameters()] == addresses


def test_a_lazy_module_is_taken_once_it_has_run():
    module = nn.LazyLinear(3)
    with pytest.raises(dm.InvalidArgumentError, match=r"weight.*materialize"):
        flatten(module)
    expected = module(torch.ones(5))
    assert_inside(module, flatten(module)[0])
    assert_equal(module(torch.ones(5)), expected)


@pytest.mark.parametrize("spaces", range(4))
def test_weights_at_odd_addresses_come_out_aligned(tmp_path, spaces):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [1, 3], "data_offsets": [0, 12]}}).encode()
    header += b" " * spaces
    path = tmp_path / "odd.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<3f", 1, 2, 3))
    module = nn.Linear(3, 1, bias=False)
    module.load_state_dict(safetensors.load_file(path), assign=True)
    assert module.weight.data_ptr() % 4 == len(header) % 4
    _, views = flatten(module)
    assert module.weight.tolist() == views["weight"].download().tolist() == [[1, 2, 3]]
    assert module.weight.data_ptr() % 512 == 0


def over(buffer, dtype, offset, count):
    return torch.frombuffer(buffer, dtype=dtype, offset=offset, count=count)


def test_tensors_that_share_only_addresses_still_share_them():
    buffer = np.arange(64, dtype=np.uint8)
    module = holding(
        octets=over(buffer, torch.uint8, 2, 20),
        wide=over(buffer, torch.int64, 5, 2),
        narrow=over(buffer, torch.int16, 19, 4),
    )
    expected = {name: tensor.tolist() for name, tensor in tensors_of(module).items()}
    assert_inside(module, flatten(module)[0])
    assert {name: tensor.tolist() for name, tensor in tensors_of(module).items()} == expected
    module.wide.fill_(-1)
    assert module.octets.tolist() == [2, 3, 4, *[255] * 16, 21]
    assert module.narrow.tolist() == [-1, *expected["narrow"][1:]]
    assert len({storage_of(tensor) for tensor in module.buffers()}) == 3


def test_shared_bytes_that_cannot_be_aligned_are_refused():
    buffer = np.zeros(64, np.uint8)
    module = holding(first=over(buffer, torch.float32, 0, 4), second=over(buffer, torch.float32, 1, 4))
    with pytest.raises(dm.InvalidArgumentError, match=r"second and first.*aligned"):
        flatten(module)
    assert module.first.data_ptr() == buffer.ctypes.data


def test_a_shared_torch_storage_moves_whole_as_cudnn_needs():
    flat = torch.arange(100.0)
    module = holding(second=flat[40:70], other=torch.ones(3), first=flat[2:30])
    flatten(module)
    assert storage_of(module.first) == storage_of(module.second) != storage_of(module.other)
    assert (module.first.storage_offset(), module.second.storage_offset()) == (2, 40)
    assert_equal(torch.empty(0).set_(module.first.untyped_storage()), flat)


def test_small_slices_share_a_torch_storage_without_bringing_it_along():
    large = torch.arange(1_000_000.0)
    module = holding(last=large[-3:], other=torch.ones(3), octets=large.view(torch.uint8)[5:9])
    storage, _ = flatten(module)
    assert storage.nbytes == 3 * 512
    assert storage_of(module.last) == storage_of(module.octets) != storage_of(module.other)
    assert_equal((module.last, module.octets), (large[-3:], large.view(torch.uint8)[5:9]))


@pytest.mark.parametrize("seed", range(20))
def test_random_aliases_see_each_others_writes_as_before(seed):
    def build():
        random = np.random.default_rng(seed)
        buffer = random.integers(0, 256, 1 << 15, dtype=np.uint8)
        skew = int(random.integers(8))
        bases = [over(buffer, torch.uint8, skew + 8 * int(random.integers(40)), 1 << 14) for _ in range(3)]
        tensors = {}
        for index in range(8):
            dtype = [torch.uint8, torch.int16, torch.int32, torch.int64][random.integers(4)]
            start, step, count = map(int, random.integers([0, 1, 0], [200, 4, 60]))
            tensors[f"t{index}"] = bases[random.integers(3)].view(dtype)[start::step][:count]
        return holding(**tensors)

    def values(module):
        return [tensor.numpy().tolist() for tensor in module.buffers()]

    module, plain = build(), build()
    assert_inside(module, flatten(module)[0])
    for index, (ours, theirs) in enumerate(zip(module.buffers(), plain.buffers(), strict=True)):
        assert values(module) == values(plain)
        ours.numpy()[:] = theirs.numpy()[:] = index


def test_a_parameter_subclass_keeps_its_class_and_attributes():
    class Sharded(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    calls = []
    module = nn.Linear(2, 2)
    module.weight = weight = Sharded(torch.eye(2))
    weight.output_dim = 0
    calls.clear()
    storage, _ = flatten(module)
    assert calls == []
    assert module.weight is weight
    assert (type(weight), weight.output_dim, weight.requires_grad) == (Sharded, 0, True)
    assert weight.tolist() == [[1, 0], [0, 1]]
    assert_inside(module, storage)


def test_attributes_that_alias_a_parameter_still_do():
    module = nn.Linear(4, 4)
    flat = torch.zeros(8)
    module.bias.data = flat[:4]
    module.row = module.weight.detach()[1]
    module.nested = {"parts": [(module.bias.data,)], "itself": module.__dict__}
    module.through_numpy = torch.from_numpy(module.weight.detach().numpy())
    module.tail_through_numpy = torch.from_numpy(flat.numpy()[5:])
    module.flat = flat
    module.weight.shard = module.weight.data[:2]
    module.helper = types.SimpleNamespace(column=module.weight.data[:, 0])
    module.unrelated, module.sparse = torch.ones(2), torch.eye(2).to_sparse()
    address = module.unrelated.data_ptr()
    _, views = flatten(module)
    assert views.keys() == {"weight", "bias"}
    with torch.no_grad():
        module.weight.fill_(3), module.bias.fill_(3)
    for alias in (module.row, module.nested["parts"][0][0], module.through_numpy, module.weight.shard):
        assert (alias == 3).all()
    assert (module.helper.column == 3).all()
    module.flat += 1
    assert (module.bias.tolist(), module.tail_through_numpy.tolist()) == ([4] * 4, [1] * 3)
    assert module.unrelated.data_ptr() == address


def test_gradients_flow_through_a_view_of_a_parameter():
    module = nn.Module()
    module.weight = nn.Parameter(torch.arange(100_000.0)[50:56])
    module.tail = module.weight[4:]
    flatten(module)
    with torch.no_grad():
        module.weight += 1
    (module.tail**2).sum().backward()
    assert module.weight.grad.tolist() == [0, 0, 0, 0, 110, 112]


DTYPES = "bool uint8 uint16 int64 float16 bfloat16 float64 complex64 complex128 float8_e4m3fn float8_e5m2"


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_in_every_odd_shape(name):
    def build():
        values = torch.arange(12.0).reshape(3, 4)
        shapes = {"scalar": values[1, 1], "transposed": values.T, "empty": values[:0], "row": values[:1]}
        module = holding(
            **{key: tensor.to(getattr(torch, name), copy=True) for key, tensor in shapes.items()}
        )
        module.register_buffer("expanded", module.row.expand(5, 4))
        return module

    module = build()
    _, views = flatten(module)
    for key, expected in tensors_of(build()).items():
        for tensor in (getattr(module, key), torch.from_dlpack(views[key])):
            assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
            assert tensor.tolist() == expected.tolist()
        assert getattr(module, key).stride() == expected.stride()


def quantizers():
    ao = torch.ao.quantization
    return {
        "per-channel observer": ao.PerChannelMinMaxObserver,
        "moving observer": ao.MovingAveragePerChannelMinMaxObserver,
        "histogram": ao.HistogramObserver,
        "fake quantizer": ao.FakeQuantize,
        "per-channel fake quantizer": ao.default_per_channel_weight_fake_quant,
        "fused": ao.default_fused_per_channel_wt_fake_quant,
    }


@pytest.mark.parametrize("name", quantizers())
@pytest.mark.parametrize("calls_before", [0, 1])
def test_quantizers_still_resize_their_buffers(name, calls_before):
    module, plain = quantizers()[name](), quantizers()[name]()
    for call in range(3):
        if call == calls_before:
            storage, _ = flatten(module)
        inputs = torch.randn(5, 4) * (call + 1)
        assert_equal(module(inputs), plain(inputs))
    assert_equal(module.state_dict(), plain.state_dict())
    if calls_before:
        assert_inside(module, storage)


def linear():
    return nn.Linear(8, 8)


def pruned():
    return importlib.import_module("torch.nn.utils.prune").l1_unstructured(linear(), "weight", 0.5)


def traced():
    return torch.jit.trace(linear(), torch.ones(8))


MODULES = {
    "batch norm": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.PReLU()),
    "lstm": lambda: nn.LSTM(8, 6, 2, bidirectional=True),
    "gru": lambda: nn.GRU(8, 6, bias=False),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
    "old weight norm": lambda: nn.utils.weight_norm(linear()),
    "old spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
    "weight norm in an rnn": lambda: nn.utils.parametrizations.weight_norm(nn.RNN(8, 8), "weight_hh_l0"),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(linear()),
    "pruned": pruned,
    "scripted": lambda: torch.jit.script(nn.Sequential(linear(), nn.BatchNorm1d(4))),
    "traced": traced,
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(linear(), nn.LayerNorm(8))),
    "compiled": lambda: torch.compile(linear(), backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "compiled")) for name in MODULES]
)
def test_training_goes_on_as_if_nothing_had_happened(name):
    def train(flattening):
        torch.manual_seed(0)
        module = MODULES[name]()
        optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
        for step in range(4):
            output = module(torch.randn(2, 4, 8))
            loss = (output[0] if isinstance(output, tuple) else output).square().sum()
            # Once with a graph waiting for its backward pass, and again with gradients waiting for a step.
            if flattening and step == 1:
                flatten(module)
            loss.backward()
            if flattening and step == 2:
                storage, _ = flatten(module)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        if flattening:
            assert_inside(module, storage)
        return module.state_dict()

    assert_equal(train(True), train(False))


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


MODES = {
    "inference": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "meta": lambda: torch.device("meta"),
    "default device": lambda: setting(torch.set_default_device, "meta", None),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "deterministic": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "swapping": lambda: setting(torch.__future__.set_swap_module_params_on_conversion, True, False),
    "fake tensors": lambda: torch._subclasses.FakeTensorMode(),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_mode_leaves_no_trace(mode):
    module, plain = tangled_module(), tangled_module()
    with MODES[mode]():
        storage, _ = flatten(module)
    assert_inside(module, storage)
    assert not any(tensor.is_inference() for tensor in tensors_of(module).values())
    for each in (module, plain):
        each[:3](torch.eye(6)).square().sum().backward()
    assert_equal(tensors_of(module), tensors_of(plain))
    assert_equal(module[0].weight.grad, plain[0].weight.grad)


TRANSFORMS = {
    "compile": lambda function: torch.compile(function, backend="eager"),
    "grad": torch.func.grad,
    "vmap": torch.vmap,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace .*list.append")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_flattening_inside_a_transformed_function(transform):
    def flatten_and_call(inputs):
        storages.append(interop.flatten_module(module, engine)[0])
        return module(inputs).sum()

    module, engine, storages = linear(), dm.Engine("cpu"), []
    expected = TRANSFORMS[transform](lambda inputs: module(inputs).sum())(torch.eye(8))
    assert_equal(TRANSFORMS[transform](flatten_and_call)(torch.eye(8)), expected)
    assert_inside(module, *storages)


def test_a_module_made_in_inference_mode_stays_so():
    with torch.inference_mode():
        module = nn.Sequential(linear(), nn.BatchNorm1d(8))
        expected = module(torch.eye(8))
    assert_inside(module, flatten(module)[0])
    assert all(tensor.is_inference() for tensor in tensors_of(module).values())
    with torch.inference_mode():
        assert_equal(module(torch.eye(8)), expected)


def test_flattening_again_lets_go_of_the_first_storage(engine):
    module = tangled_module()
    nbytes = interop.flatten_module(module, engine, "host")[0].nbytes
    storage, _ = interop.flatten_module(module, engine, "host")
    assert live_bytes(engine, "host") == storage.nbytes == nbytes
    assert_equal(tensors_of(module), tensors_of(tangled_module()))


def test_a_flat_module_is_copied_and_saved_like_any_other(tmp_path):
    def build():
        module = nn.Sequential(linear(), linear(), nn.BatchNorm1d(8))
        module[1].weight = module[0].weight
        return module

    module, loaded, file = build(), build(), io.BytesIO()
    storage, _ = flatten(module)
    expected = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    torch.save(module, file)
    file.seek(0)
    safetensors.save_model(module, tmp_path / "model.safetensors")
    safetensors.load_model(loaded, tmp_path / "model.safetensors")
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch.load(file, weights_only=False)]
    storage.engine.service_stream.fill(storage, 0)
    for each in [*copies, loaded]:
        assert_equal(each.state_dict(), expected)
        assert each[1].weight is each[0].weight
    module.load_state_dict(expected)
    assert_inside(module, storage)
    assert_equal(module.state_dict(), expected)
