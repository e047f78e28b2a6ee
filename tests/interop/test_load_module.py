"""`load_module` and `save_module` on small modules, on the CPU and on a GPU. Each is held to torch's own."""

import copy
import threading
from unittest import mock

import numpy as np
import pytest

import dnnl_mem as dm
from tests.interop.helpers import tensors_of
from tests.support import require, run_python

pytestmark = pytest.mark.frameworks

torch = require("torch")
nn = torch.nn
files = require("safetensors.torch")
front = require("dnnl_mem.interop.torch")
load_module, save_module = front.load_module, front.save_module


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def engine(device):
    with dm.Engine(device) as engine:
        yield engine


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def build(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(40, 24), nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5), nn.Linear(24, 40))
    model[3].weight = model[0].weight
    model[1].to(memory_format=torch.channels_last)
    model[2](torch.randn(4, 5, 2, 2))
    model.register_buffer("mask", torch.rand(7) > 0.5)
    model.register_buffer("nothing", torch.empty(0, 3))
    model.register_buffer("cache", torch.randn(3), persistent=False)
    model.scale = nn.Parameter(torch.randn(()))
    return model.to(dtype)


def state_of(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def assert_state(model, expected):
    actual = state_of(model)
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def write(path, state):
    files.save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path)
    return path


def as_arrays(state):
    with dm.Engine("cpu") as engine:
        return {name: engine.upload(tensor).download() for name, tensor in state.items()}


SOURCES = {
    "path": lambda state, engine, path: write(path, state),
    "file tensors": lambda state, engine, path: dict(dm.open_safetensors(write(path, state))),
    "tensors": lambda state, engine, path: state,
    "tensors on the device": lambda state, engine, path: {
        name: each.to(engine.info.backend) for name, each in state.items()
    },
    "arrays": lambda state, engine, path: as_arrays(state),
    "views": lambda state, engine, path: {name: engine.upload(each) for name, each in state.items()},
    "views that torch cannot take": lambda state, engine, path: dm.Engine("sim").load_safetensors(
        as_arrays(state)
    ),
}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("float32",) * 2, ("bfloat16", "float32"), ("float16", "bfloat16")]
)
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_it_loads_as_torch_does_and_no_address_changes(engine, device, path, source, ours, theirs, flat):
    model, state = build(0, getattr(torch, ours)), state_of(build(1, getattr(torch, theirs)))
    (expected := copy.deepcopy(model)).load_state_dict(state)
    front.flatten_module(model, engine) if flat else model.to(device)
    before, seen = {name: each.data_ptr() for name, each in tensors_of(model).items()}, []
    keys = load_module(model, engine, source(state, engine, path), progress=lambda *each: seen.append(each))
    assert (keys.missing_keys, keys.unexpected_keys) == keys == ([], [])
    assert_state(model, state_of(expected))
    assert {name: each.data_ptr() for name, each in tensors_of(model).items()} == before
    assert torch.equal(model.cache.cpu(), expected.cache)
    total = sum(each.nbytes for name, each in state.items() if name != "3.weight")
    assert seen == sorted(seen) and seen[-1] == (total, total)


def test_a_module_may_lie_partly_on_the_host_whatever_the_engine(engine, device, path):
    model, state = build(0), state_of(build(1, torch.float64))
    model[1].to(device)
    for each in (engine, dm.Engine("cpu"), dm.Engine("sim")):
        model.load_state_dict(state_of(build(0)))
        load_module(model, each, write(path, state))
        assert_state(model, state_of(build(1)))


@pytest.mark.parametrize("shape", [(3000,), (7, 900), (2, 3, 2000)])
def test_a_cast_goes_through_bounded_scratch_memory(engine, device, path, shape, monkeypatch):
    casting = require("dnnl_mem.interop._casting")
    monkeypatch.setattr(casting, "_SCRATCH_BYTES", 8192)
    values = torch.randn(shape, dtype=torch.float64)
    values.view(-1)[:4] = torch.tensor([torch.nan, torch.inf, 1e300, 1e-300], dtype=torch.float64)
    model = nn.ParameterDict(
        {"w": torch.zeros(shape[::-1], dtype=torch.bfloat16).permute(*range(len(shape))[::-1])}
    )
    with mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
        load_module(model.to(device), engine, write(path, {"w": values}))
    assert max(call.args[0] for call in empty.call_args_list) == 8192
    assert_state(model, {"w": values.bfloat16()})


def test_a_full_device_casts_through_less(engine, device, path):
    def empty(size, real=torch.empty, **options):
        if size > 1 << 20:
            raise torch.OutOfMemoryError
        return real(size, **options)

    model, values = nn.ParameterDict({"w": torch.zeros(1 << 20).half()}).to(device), torch.randn(1 << 20)
    with mock.patch.object(torch, "empty", empty):
        load_module(model, engine, write(path, {"w": values}))
    assert_state(model, {"w": values.half()})


@pytest.mark.parametrize("name", ["0.weight", "3.weight"])
def test_a_tied_weight_comes_under_either_name(engine, device, path, name):
    model, state = build(0).to(device), state_of(build(1))
    del state[name]
    assert load_module(model, engine, write(path, state)) == ([], [])
    assert_state(model, state_of(build(1)))


def without(name):
    return lambda state: {key: value for key, value in state.items() if key != name}


REFUSED = {
    "lacks '2.running_var'.*state_dict().*strict=False": without("2.running_var"),
    "no place for 'cache'": lambda state: state | {"cache": torch.ones(3)},
    r"'3.bias' has shape \(41,\) in the source, but \(40,\)": lambda state: (
        state | {"3.bias": torch.ones(41)}
    ),
    "'3.bias' is torch.int64.*only floats": lambda state: state | {"3.bias": torch.ones(40).long()},
    "'0.weight' and '3.weight' are tied": lambda state: state | {"3.weight": state["0.weight"] + 1},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("source", ["path", "tensors on the device"])
@pytest.mark.parametrize("message", REFUSED)
def test_a_source_that_does_not_fit_is_refused_before_anything_moves(
    engine, device, path, message, source, dtype
):
    model = build(0, dtype).to(device)
    with pytest.raises(dm.InvalidArgumentError, match=message):
        load_module(model, engine, SOURCES[source](REFUSED[message](state_of(build(1))), engine, path))
    assert_state(model, state_of(build(0, dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sleep_an_open_map_and_a_closed_file_are_refused_before_anything_moves(engine, path, dtype):
    model, pool = build(0, dtype), dm.Pool(engine, virtual_memory=True)
    _, views = front.flatten_module(model, engine, pool=pool)
    write(path, state_of(build(1)))
    with views["3.bias"][5:].map(access="read"), pytest.raises(dm.MapError):
        load_module(model, engine, path)
    with dm.open_safetensors(path) as closed:
        mixed = state_of(build(1, dtype)) | {"3.bias": closed["3.bias"]}
    with pytest.raises(dm.InvalidArgumentError, match="closed"):
        load_module(model, engine, mixed)
    pool.sleep()
    with pytest.raises(dm.InvalidArgumentError, match="asleep"):
        load_module(model, engine, path)
    pool.wake()
    assert_state(model, state_of(build(0, dtype)))


def test_without_strict_it_gives_what_was_left_over_but_refuses_to_load_nothing(engine, device):
    model, bias = build(0).to(device), torch.ones(40)
    ours = load_module(model, engine, {"3.bias": bias, "other": bias}, strict=False)
    assert ours == (list(without("3.bias")(model.state_dict())), ["other"])
    assert_state(model, state_of(build(0)) | {"3.bias": bias})
    with pytest.raises(dm.InvalidArgumentError, match=r"nothing was loaded.*'model\.3\.bias'"):
        load_module(model, engine, {"model.3.bias": bias}, strict=False)


@pytest.mark.parametrize("source", ["path", "tensors on the device"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensors_that_overlap_must_agree_whatever_is_cast(engine, device, path, source, dtype):
    model, weight, values = (
        nn.Module(),
        torch.zeros(3, 3, device=device),
        torch.arange(9.0, dtype=dtype).view(3, 3),
    )
    for name, tensor in {"whole": weight, "turned": weight.T, "part": weight[1:]}.items():
        model.register_buffer(name, tensor)
    state = {"whole": values, "turned": values.T, "part": values[1:]}
    with pytest.raises(dm.InvalidArgumentError, match="different values"):
        load_module(model, engine, SOURCES[source](state | {"part": values[:2]}, engine, path))
    assert not weight.any()
    load_module(model, engine, SOURCES[source](state, engine, path))
    assert weight.tolist() == values.tolist()


def test_a_source_in_a_sleeping_pool_is_refused(engine, device):
    model, other, pool = build(0).to(device), build(1), dm.Pool(engine, virtual_memory=True)
    front.flatten_module(other, engine, pool=pool)
    pool.sleep()
    with pytest.raises(dm.InvalidArgumentError, match="asleep"):
        load_module(model, engine, other.state_dict())


def test_a_compiled_module_is_saved_and_loaded_under_its_plain_names(engine, path):
    model = build(0)
    model[1] = torch.compile(model[1], backend="eager")
    save_module(compiled := torch.compile(model, backend="eager"), engine, path)
    assert list(files.load_file(path)).count("1.weight") == 1
    load_module(compiled, engine, state := state_of(build(1)))
    assert torch.equal(model[1].weight, state["1.weight"])
    assert load_module(compiled, engine, compiled.state_dict()) == ([], [])


def adapted(seed, **options):
    peft, transformers = require("peft"), require("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"], **options}))
    torch.manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        nn.init.normal_(parameter)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapters_own_file_loads_whole(tmp_path, options):
    model, new = adapted(1, **options), adapted(2, **options)
    new.save_pretrained(tmp_path)
    assert load_module(model, dm.Engine("cpu"), tmp_path, strict=False).unexpected_keys == []
    assert_state(model, state_of(new))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj"]}, "other layers"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "other layers"),
        ({"lora_alpha": 99}, "lora_alpha=99"),
        ({"r": 2}, "has shape"),
        ({}, "merged"),
    ],
)
def test_an_adapter_that_would_load_in_part_is_refused(tmp_path, options, message):
    adapted(2, **options).save_pretrained(tmp_path)
    model = adapted(1)
    if not options:
        model.merge_adapter()
    before = state_of(model)
    with pytest.raises(dm.InvalidArgumentError, match=message):
        load_module(model, dm.Engine("cpu"), tmp_path, strict=False)
    assert_state(model, before)


@pytest.mark.gpu
def test_no_call_breaks_a_capture(path):
    model, graph = nn.Linear(2, 2, device="cuda"), torch.cuda.CUDAGraph()
    state = state_of(nn.Linear(2, 2).double())
    with dm.Engine("cuda") as engine, torch.no_grad(), torch.cuda.graph(graph):
        model.bias.fill_(5)
        for call, arguments in ((load_module, [state]), (save_module, [path]), (front.flatten_module, [])):
            with pytest.raises(dm.UnsupportedError, match="capturing"):
                call(model, engine, *arguments)
    graph.replay()
    assert model.bias.tolist() == [5, 5]


def test_a_modules_own_tensors_may_be_its_source(engine, device):
    model = nn.ParameterDict({name: torch.randn(1 << 21) for name in "abc"}).to(device)
    old, own = state_of(model), model.state_dict()
    load_module(model, engine, {"a": own["b"], "b": own["a"], "c": own["c"]})
    assert_state(model, {"a": old["b"], "b": old["a"], "c": old["c"]})


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


def test_state_that_is_no_live_tensor_is_refused(engine, path):
    model, meta = WithExtraState(2, 2), nn.Linear(2, 2, device="meta")
    with pytest.raises(dm.InvalidArgumentError, match=r"'_extra_state'.*load_state_dict"):
        load_module(model, engine, model.state_dict())
    assert load_module(model, engine, {"bias": torch.ones(2)}, strict=False) == (
        ["weight", "_extra_state"],
        [],
    )
    with pytest.raises(dm.InvalidArgumentError, match="'weight' is not a plain"):
        load_module(meta, engine, nn.Linear(2, 2).state_dict())
    for module, message in ((model, "'_extra_state' is a dict"), (meta, "'weight' is not a plain")):
        with pytest.raises(dm.InvalidArgumentError, match=message):
            save_module(module, engine, path)
    assert not path.exists()


def test_names_are_those_of_the_state_dict_and_a_hook_hides_no_parameter(engine):
    wrapper = require("torch.distributed.algorithms._checkpoint.checkpoint_wrapper").checkpoint_wrapper
    model, state = nn.Sequential(wrapper(nn.Linear(2, 2))), state_of(nn.Sequential(nn.Linear(2, 2)))
    load_module(model, engine, state)
    assert_state(model, state)
    hiding = nn.Linear(2, 2)
    hiding.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("bias"))
    with pytest.raises(dm.InvalidArgumentError, match="lacks 'bias'"):
        load_module(hiding, engine, hiding.state_dict())


def test_a_backward_pass_over_the_old_weights_raises_and_inference_tensors_load(engine, device):
    model = nn.Linear(2, 2, device=device)
    loss = model(torch.ones(2, device=device, requires_grad=True)).sum()
    load_module(model, engine, state := state_of(nn.Linear(2, 2).double()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = nn.Linear(2, 2, device=device)
    load_module(frozen, engine, state)
    assert_state(frozen, state_of(model))


@pytest.mark.parametrize("call", [load_module, save_module])
def test_arguments_of_the_wrong_type_are_named(engine, path, call):
    for arguments, word in (((1, engine, path), "module"), ((build(0), "cpu", path), "engine")):
        with pytest.raises(TypeError, match=word):
            call(*arguments)
    with pytest.raises(TypeError, match="progress"):
        call(build(0), engine, path, progress=1)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_save_writes_a_tied_weight_once_and_loads_again(engine, device, path, dtype, wait):
    model, free = build(0, dtype).to(device), threading.Event()
    future = save_module(
        model, engine, path, metadata={"a": "b"}, progress=lambda *_: wait or free.wait(), wait=wait
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    free.set()
    assert (future if wait else future.result()) is None
    expected = state_of(build(0, dtype))
    torch.testing.assert_close(files.load_file(path), without("3.weight")(expected), rtol=0, atol=0)
    assert dict(dm.open_safetensors(path).metadata) == {"format": "pt", "a": "b"}
    load_module(model, engine, path)
    assert_state(model, expected)


def test_a_tied_weight_is_saved_under_the_name_that_transformers_looks_for(engine, path):
    model = nn.Sequential(build(0))
    model[0]._tied_weights_keys = {"0.weight": "3.weight"}
    save_module(model, engine, path)
    assert {"0.0.weight", "0.3.weight"} & set(files.load_file(path)) == {"0.3.weight"}


def test_a_mapping_is_saved_as_torch_means_it_under_every_name(engine, device, path):
    waves = torch.randn(6, dtype=torch.complex64, device=device)
    tensors = {
        "a": waves,
        "b": waves,
        "conjugate": waves.conj(),
        "negated": waves.conj().imag,
        "step": torch.tensor(3),
    }
    tensors |= {"spread": waves[:1].expand(4, 2), "learnt": torch.ones(2, device=device, requires_grad=True)}
    tensors["narrow"] = torch.arange(4.0, device=device).to(torch.float8_e4m3fn)
    save_module(tensors, engine, path, wait=False).result()
    saved = files.load_file(path)
    assert {name: (each.dtype, each.tolist()) for name, each in saved.items()} == {
        name: (each.dtype, each.resolve_conj().resolve_neg().tolist()) for name, each in tensors.items()
    }


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_load_and_a_save_follow_torchs_stream_and_a_graph_sees_the_load(path, dtype):
    model, inputs = nn.Linear(64, 64, device="cuda", dtype=dtype), torch.ones(64, device="cuda", dtype=dtype)
    new, graph = nn.Linear(64, 64), torch.cuda.CUDAGraph()
    with dm.Engine("cuda") as engine, torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        front.flatten_module(model, engine)
        model(inputs)
        with torch.cuda.graph(graph):
            outputs = model(inputs)
        write(path, new.state_dict())
        torch.cuda._sleep(200_000_000)
        model.weight.zero_()
        load_module(model, engine, path)
        graph.replay()
        assert torch.equal(outputs, new.to("cuda", dtype)(inputs))
        torch.cuda._sleep(200_000_000)
        model.bias.fill_(3)
        future = save_module(model, engine, path, wait=False)
        model.bias.fill_(4)
        future.result()
    assert files.load_file(path)["bias"].tolist() == [3] * 64


@pytest.mark.parametrize("name", ["float32", "bool", "complex64", "bfloat16", "float8_e5m2"])
def test_torchs_dtypes_are_taken_and_its_tensors_uploaded(engine, name):
    dtype = getattr(torch, name)
    values = torch.arange(6.0).reshape(2, 3).to(dtype).T
    view = engine.upload(values)
    assert (
        view.dtype == engine.empty(1, dtype).dtype == view.view(dtype).dtype == view.storage.view(name).dtype
    )
    assert view.download().tobytes() == values.contiguous().view(torch.uint8).numpy().tobytes()
    with view.storage.map(dtype) as array:
        assert array.dtype == view.dtype


def test_a_dtype_of_torchs_that_memory_cannot_hold_is_named(engine):
    with pytest.raises(dm.InvalidArgumentError, match="qint8"):
        engine.empty(1, torch.qint8)
    assert np.dtype(engine.empty(1, torch.long).dtype) == np.int64


def test_a_cast_to_bfloat16_beside_an_open_map_needs_no_ml_dtypes():
    result = run_python("""
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy as np, torch, dnnl_mem as dm
        from dnnl_mem.interop.torch import load_module

        engine, model = dm.Engine("cpu"), torch.nn.Linear(1, 2, bias=False, dtype=torch.bfloat16)
        with engine.allocate(4).map():
            load_module(model, engine, {"weight": np.full((2, 1), 1.5, np.float32)})
        print(model.weight.tolist())
    """)
    assert (result.stdout, result.stderr) == ("[[1.5], [1.5]]\n", "")
