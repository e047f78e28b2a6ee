"""Models that their own framework loaded, then moved, updated, slept and saved, judged by that framework.

`-k random` selects the tests that need no network, and `-m gpu` those of them that run on CUDA.
"""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import dnnl_mem as dm
from tests.interop import apart
from tests.interop.helpers import assert_inside, pretrained, tensors_of
from tests.support import require

torch = require("torch")
transformers = require("transformers")
safetensors = require("safetensors.torch")
interop = importlib.import_module("dnnl_mem.interop.torch")
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.slow,
    pytest.mark.timeout(300),
    # Some of the frameworks' modules use torch.jit.script.
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("one_torch_thread"),
]

TOKENS = torch.tensor([[46, 31, 28, 48]])
DECODER = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def wave(*shape):
    return torch.arange(float(torch.Size(shape).numel())).sin().reshape(shape)


def checked(model, report):
    assert not any(report.values()), report
    return model


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in tensors_of(model).items()}


def distinct(model):
    """The model's state, with a tied weight under one of its names."""
    return {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values()


class Stock:
    """How a framework makes, loads and runs a model. The defaults are transformers'."""

    file = "model.safetensors"
    own, cast = torch.float32, torch.bfloat16
    auto = "AutoModelForCausalLM"
    # Whether the checkpoint has the module's whole state, under the module's names.
    loads_by_path = True

    def original(self, scratch):
        return Path(pretrained(self.name))

    def load(self, folder, dtype):
        auto = getattr(transformers, self.auto)
        return checked(*auto.from_pretrained(folder, dtype=dtype, output_loading_info=True))

    def inputs(self):
        return {"input_ids": TOKENS}

    def run(self, model, dtype):
        device = next(model.parameters()).device
        inputs = {
            name: tensor.to(device, dtype if tensor.is_floating_point() else None)
            for name, tensor in self.inputs().items()
        }
        return model(**inputs)[0].cpu()

    def update(self, model, engine, folder, dtype):
        source = folder / self.file if self.loads_by_path else self.load(folder, dtype).state_dict()
        missing, unexpected = interop.load_module(model, engine, source)
        assert not missing and not unexpected

    reload = update

    def to_save(self, model):
        """What to give `save_module`, and the tensors that it must write."""
        return model, distinct(model)


class SmolLM2(Stock):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    own, cast = torch.bfloat16, torch.float16


class FlanT5(Stock):
    name, auto = "google/flan-t5-small", "AutoModelForSeq2SeqLM"

    def inputs(self):
        return {"input_ids": TOKENS, "decoder_input_ids": TOKENS}


class Whisper(Stock):
    name, auto = "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"

    def inputs(self):
        return {"input_features": wave(1, 80, 16), "decoder_input_ids": TOKENS}

    def run(self, model, dtype):
        # The encoder insists on 30 seconds of sound, which take a CPU several seconds in bfloat16.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.config, "max_source_positions", 8)
            patch.setattr(model.model.encoder.embed_positions, "num_embeddings", 8)
            return super().run(model, dtype)


class ResNet(Stock):
    name = "timm/resnet18.a1_in1k"

    def load(self, folder, dtype):
        with apart.timm() as timm:
            model = timm.create_model(f"local-dir:{folder}", pretrained=True)
        # timm's loader forgives some mismatches.
        with dm.open_safetensors(folder / self.file) as checkpoint:
            assert set(checkpoint) == set(model.state_dict())
        return model.to(dtype).eval()

    def inputs(self):
        return {"x": wave(1, 3, 32, 32)}


class Mixtral(Stock):
    """transformers renames the experts' weights as it loads them, and fuses them."""

    loads_by_path = False

    def original(self, scratch):
        config = transformers.MixtralConfig(num_local_experts=4, **DECODER)
        transformers.MixtralForCausalLM(config).save_pretrained(scratch)
        return scratch


class Diffusion(Stock):
    file = "diffusion_pytorch_model.safetensors"
    own, cast = torch.bfloat16, torch.float32

    def original(self, scratch):
        sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
        require("diffusers").DiTTransformer2DModel(**sizes).bfloat16().save_pretrained(scratch)
        return scratch

    def load(self, folder, dtype):
        load = require("diffusers").DiTTransformer2DModel.from_pretrained
        return checked(*load(folder, torch_dtype=dtype, output_loading_info=True))

    def inputs(self):
        return {"hidden_states": wave(1, 4, 8, 8), "timestep": TOKENS[0, :1], "class_labels": TOKENS[0, 1:2]}


class LoRA(Stock):
    """The checkpoint is the adapter alone, and its names leave out the adapter's own."""

    file = "adapter_model.safetensors"
    loads_by_path = False

    def original(self, scratch):
        peft = require("peft")
        config = transformers.LlamaConfig(tie_word_embeddings=True, **DECODER)
        transformers.LlamaForCausalLM(config).save_pretrained(scratch / "base")
        self.base = scratch / "base"
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(super().load(self.base, self.own), lora).save_pretrained(scratch)
        return scratch

    def load(self, folder, dtype):
        peft, base = require("peft"), super().load(self.base, dtype)
        model = peft.PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=False, torch_device="cpu")
        with dm.open_safetensors(folder / self.file) as checkpoint:
            assert set(checkpoint) == set(peft.get_peft_model_state_dict(model))
        return model

    def update(self, model, engine, folder, dtype):
        missing, unexpected = interop.load_module(model, engine, folder / self.file, strict=False)
        assert missing and not unexpected
        assert not [name for name in missing if "lora_" in name]

    def to_save(self, model):
        adapter = require("peft").get_peft_model_state_dict(model)
        return adapter, adapter.values()


def beside_its_configuration(original, folder):
    folder.mkdir()
    for path in original.glob("*config.json"):
        shutil.copyfile(path, folder / path.name)
    return folder


def retrain(stock, original, folder):
    """A checkpoint in the original's format, in which every tensor has other values."""
    tensors = safetensors.load_file(original / stock.file)
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {stock.own}
    for tensor in tensors.values():
        tensor.mul_(0.95).add_(0.001) if tensor.is_floating_point() else tensor.add_(1)
    safetensors.save_file(tensors, beside_its_configuration(original, folder) / stock.file, {"format": "pt"})
    return folder


def stock_output(stock, model, dtype, device):
    # A mapped file is not aligned as torch's own memory is, and kernels may then sum in another order.
    for tensor in tensors_of(model).values():
        if tensor.data_ptr() % 64:
            tensor.data = tensor.data.clone()
    return stock.run(model.to(device), dtype)


def bytes_of(tensor):
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()


def assert_same_state(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert np.array_equal(bytes_of(ours[name]), bytes_of(tensor)), name


@torch.no_grad()
def assert_follows_the_stock_loader(stock, precision, device, scratch):
    torch.manual_seed(0)
    dtype, original = getattr(stock, precision), stock.original(scratch / "original")
    retrained = retrain(stock, original, scratch / "retrained")
    first, second = stock.load(original, dtype), stock.load(retrained, dtype)
    before, after = (stock_output(stock, each, dtype, device) for each in (first, second))
    assert before.isfinite().all() and after.isfinite().all() and not torch.equal(before, after)

    def assert_equals(expected, output):
        assert addresses(model) == placed
        assert_same_state(model, expected)
        assert torch.equal(stock.run(model, dtype), output)

    engine, _ = interop.attach(device)
    pool = dm.Pool(engine, virtual_memory=True, zero_init=True)
    model = stock.load(original, dtype)
    storage, _ = interop.flatten_module(model, engine, pool=pool)
    placed = addresses(model)
    assert_inside(model, storage)
    assert {tensor.device.type for tensor in tensors_of(model).values()} == {device}
    assert_equals(first, before)

    if not stock.loads_by_path:
        with pytest.raises(dm.InvalidArgumentError, match="state_dict"):
            interop.load_module(model, engine, retrained / stock.file)
        assert_equals(first, before)
    stock.update(model, engine, retrained, dtype)
    assert_equals(second, after)

    source, written = stock.to_save(model)
    blocking, background = (beside_its_configuration(original, scratch / name) for name in ("now", "later"))
    interop.save_module(source, engine, blocking / stock.file)
    saving = interop.save_module(source, engine, background / stock.file, wait=False)

    # The save has its snapshot, so the weights may go at once.
    pool.sleep(keep=False)
    pool.wake()
    assert not any(bytes_of(parameter).any() for parameter in model.parameters())
    stock.reload(model, engine, original, dtype)
    assert_equals(first, before)

    saving.result()
    for folder in (blocking, background):
        with dm.open_safetensors(folder / stock.file) as checkpoint:
            assert len(checkpoint) == len(written)
        again = stock.load(folder, dtype)
        assert_same_state(again, second)
    assert torch.equal(stock_output(stock, again, dtype, device), after)


@pytest.fixture
def scratch(tmp_path):
    """pytest would keep these gigabytes for three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("precision", ["own", "cast"])
@pytest.mark.parametrize("stock", [SmolLM2, FlanT5, Whisper, ResNet])
def test_a_published_model(stock, precision, scratch):
    assert_follows_the_stock_loader(stock(), precision, "cpu", scratch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["own", "cast"])
@pytest.mark.parametrize("stock", [Mixtral, Diffusion, LoRA])
def test_a_random_model(stock, precision, device, scratch):
    assert_follows_the_stock_loader(stock(), precision, device, scratch)
