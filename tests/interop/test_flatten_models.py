"""`flatten_module` on many of transformers' architectures."""

import importlib

import pytest

import dnnl_mem as dm
from tests.interop.helpers import assert_inside
from tests.support import require

torch = require("torch")
transformers = require("transformers")
interop = importlib.import_module("dnnl_mem.interop.torch")
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.slow,
    pytest.mark.timeout(300),
    # Some of transformers' modules use torch.jit.script.
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def text():
    return {"input_ids": torch.tensor([[46, 31, 28, 48, 38, 7]])}


def text_and_reply():
    return text() | {"decoder_input_ids": torch.tensor([[5, 9, 11]])}


def image():
    return {"pixel_values": torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32).sin()}


def sound():
    return {"input_values": torch.arange(800.0).sin()[None]}


@torch.no_grad()
def assert_survives_flattening(model, inputs, folder=None):
    expected = model.eval()(**inputs)[0]
    pool = dm.Pool(dm.Engine("cpu"), zero_init=True)
    storage, _ = interop.flatten_module(model, pool.engine, pool=pool)
    assert_inside(model, storage)
    # Kernels may sum in another order once the weights are aligned.
    torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-4, atol=1e-4)
    if folder:
        model.save_pretrained(folder)
        again = type(model).from_pretrained(folder)
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        pool.sleep(keep=False)
        pool.wake()
        never_saved = model._keys_to_ignore_on_save or ()
        state = {name: tensor for name, tensor in again.state_dict().items() if name not in never_saved}
        model.load_state_dict(state, strict=False)
        torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-4, atol=1e-4)


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = SMALL | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
BOTH_WAYS = TEXT | {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_start_token_id": 0}
CONVOLUTIONS = {"conv_dim": [16, 16], "conv_kernel": [4, 4], "conv_stride": [2, 2]}
ARCHITECTURES = {
    **dict.fromkeys(["gpt2", "gpt_neox", "gpt_bigcode", "bloom", "falcon", "opt"], ("CausalLM", text, TEXT)),
    **dict.fromkeys(["llama", "mistral", "qwen3", "gemma2", "phi3", "olmo2"], ("CausalLM", text, DECODER)),
    "mixtral": ("CausalLM", text, DECODER | {"num_local_experts": 4}),
    "qwen3_moe": ("CausalLM", text, DECODER | EXPERTS | {"num_experts": 4}),
    "mamba": ("CausalLM", text, TEXT),
    "rwkv": ("CausalLM", text, TEXT),
    **dict.fromkeys(["bert", "roberta", "albert", "deberta-v2", "modernbert"], ("MaskedLM", text, TEXT)),
    "marian": ("Seq2SeqLM", text_and_reply, BOTH_WAYS | {"decoder_vocab_size": 64}),
    "t5": ("Seq2SeqLM", text_and_reply, TEXT),
    "bart": ("Seq2SeqLM", text_and_reply, BOTH_WAYS),
    "m2m_100": ("Seq2SeqLM", text_and_reply, BOTH_WAYS),
    "vit": ("ImageClassification", image, SMALL | {"image_size": 32}),
    "beit": ("ImageClassification", image, SMALL | {"image_size": 32, "use_relative_position_bias": True}),
    "convnext": ("ImageClassification", image, {"hidden_sizes": [8] * 4, "depths": [1] * 4}),
    "mobilenet_v2": ("ImageClassification", image, {"depth_multiplier": 0.25}),
    "wav2vec2": ("CTC", sound, TEXT | CONVOLUTIONS),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_small_model(architecture, tmp_path):
    task, inputs, options = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    model.save_pretrained(tmp_path / "plain")
    assert_survives_flattening(model, inputs(), tmp_path / "flat")
    # A loaded model has other storages: parts of a mapped file, and tensors fused as they were read.
    assert_survives_flattening(type(model).from_pretrained(tmp_path / "plain"), inputs())
