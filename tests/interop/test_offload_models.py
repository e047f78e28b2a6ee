"""Stock models under a budget give what they give when they are resident, to the bit.

Those that are random need no network.
"""

import copy

import pytest

from tests.interop import apart
from tests.interop.helpers import pretrained
from tests.interop.offloading import Pair, interop, on_each_device, same, torch, total_bytes
from tests.support import require

transformers = require("transformers")
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("one_torch_thread"),
]

TOKENS = [[46, 31, 28, 48], [5, 9, 31, 2]]
SMALL = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "decoder_start_token_id": 0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(tie_word_embeddings=True, **SMALL, **HEADS),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=4, n_head=4),
    "gemma2": lambda: transformers.Gemma2Config(head_dim=16, **SMALL, **HEADS),
    "mixtral": lambda: transformers.MixtralConfig(num_local_experts=4, **SMALL, **HEADS),
    # It reads the weights of submodules that it never calls.
    "mamba": lambda: transformers.MambaConfig(state_size=4, **SMALL),
    # At its first call it rescales its blocks' weights from outside them.
    "rwkv": lambda: transformers.RwkvConfig(rescale_every=2, **SMALL),
    "t5": lambda: transformers.T5Config(**T5),
}


def random_model(name, dtype=torch.float32):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(CONFIGS[name]()).to(dtype).eval()


def generate(model, **options):
    tokens = torch.tensor(TOKENS, device=model.device)
    options |= {
        "max_new_tokens": 4,
        "pad_token_id": 0,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return result.sequences, result.logits


@on_each_device
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("share", "dtype"), [(0, torch.float32), (0.5, torch.bfloat16)])
def test_a_random_model_generates(device, name, share, dtype):
    pair = Pair(random_model(name, dtype), device, share)
    assert pair.ours.device.type == device
    pair.check(generate)
    pair.check(lambda model: generate(model, do_sample=True), times=1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_generation_with_a_static_cache_which_compiles_the_model():
    pair = Pair(random_model("llama"), "cuda")
    expected = generate(pair.resident, cache_implementation="static", disable_compile=True)
    assert same(generate(pair.ours, cache_implementation="static"), expected)


@pytest.mark.parametrize(
    ("name", "auto"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"), ("google/flan-t5-small", "Seq2SeqLM")],
)
def test_a_published_model_generates_from_its_mapped_file(name, auto):
    model = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(pretrained(name))
    pair = Pair(model, "cpu", 0.2, host_limit=total_bytes(model) // 4)
    pair.check(generate, times=1)


@on_each_device
def test_transformers_saves_an_offloaded_model(device, tmp_path):
    pair = Pair(random_model("llama"), device)
    expected = pair.check(generate)
    pair.ours.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert same(again.state_dict(), pair.resident.state_dict())
    assert same(pair.check(generate), expected)


@on_each_device
def test_layers_of_transformers_compiled_one_by_one(device):
    torch.compiler.reset()
    pair = Pair(random_model("llama"), device)
    tokens, layers = torch.tensor(TOKENS, device=device), pair.ours.model.layers
    for at in (0, 1):
        layers[at].compile(fullgraph=True, backend="eager")
        layers[at + 2] = torch.compile(layers[at + 2], fullgraph=True, backend="eager")
    with torch.no_grad():
        assert same(*(model(tokens, use_cache=False).logits for model in pair))


@pytest.mark.gpu
def test_a_step_of_a_llama_in_a_graph():
    pair, graph = Pair(random_model("llama", torch.bfloat16), "cuda"), torch.cuda.CUDAGraph()
    tokens = torch.tensor(TOKENS, device="cuda")
    options = {"use_cache": False, "attention_mask": torch.ones(2, 1, 4, 4, device="cuda").tril().bool()}
    pair.check(lambda model: model(tokens, **options).logits)
    with torch.no_grad():
        with torch.cuda.graph(graph):
            logits = pair.ours(tokens, **options).logits
        tokens += 1
        graph.replay()
        assert same(logits, pair.resident(tokens, **options).logits)


def with_adapter(model):
    peft = require("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    # With these values the merge is exact, so it is the same on the host as on the device.
    values = torch.Generator().manual_seed(0)
    for name, parameter in adapted.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.copy_(torch.randint(-4, 5, parameter.shape, generator=values) / 64)
    return adapted.eval()


@on_each_device
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_is_added_and_merged(device, when, safe_merge):
    pair = Pair(with_adapter(random_model("llama")) if when == "before" else random_model("llama"), device)
    first = pair.check(generate)
    if when == "after":
        pair.ours, pair.resident = map(with_adapter, pair)
        assert not same(pair.check(generate), first)
    assert any("lora_" in name for name in pair.streamed())
    pair.ours, pair.resident = (model.merge_and_unload(safe_merge=safe_merge) for model in pair)
    pair.check(generate)
    assert same(pair.ours.state_dict(), pair.resident.state_dict())


@on_each_device
def test_a_merged_adapter_that_a_later_call_unmerges(device):
    def without_the_adapter(model):
        with model.disable_adapter():
            return generate(model)

    pair = Pair(with_adapter(random_model("llama")), device)
    for model in pair:
        model.merge_adapter()
    assert not same(pair.check(generate), pair.check(without_the_adapter))
    pair.check(generate)
    assert same(pair.ours.state_dict(), pair.resident.state_dict())


@on_each_device
@pytest.mark.parametrize("recomputes", [False, True])
def test_an_adapter_is_trained(device, recomputes):
    pair = Pair(with_adapter(random_model("llama")).train(), device)
    tokens = torch.tensor(TOKENS, device=device)
    for model in pair:
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert same(*([each.grad for each in model.parameters()] for model in pair))


@pytest.fixture
def quantize():
    # transformers looks for torchao as it loads its first model.
    generate(random_model("llama"))
    with apart.torchao() as torchao:
        yield lambda model: torchao.quantize_(model.model.layers, torchao.Int8WeightOnlyConfig()) or model


@on_each_device
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("when", ["before", "after"])
def test_weights_that_torchao_has_quantized_are_streamed(device, when, quantize):
    model = random_model("llama", torch.bfloat16)
    budget, (engine, _) = total_bytes(model) * 2 // 5, interop.attach(device)
    with interop.offload(quantize(model) if when == "before" else model, engine, budget=budget) as handle:
        if when == "after":
            quantize(model)
        resident = copy.deepcopy(model).to(device)
        assert same(generate(model), generate(resident))
        model.model.layers[2].mlp.up_proj.cpu()
        assert same(generate(model), generate(resident))
        weights = [layer.mlp.up_proj.weight for layer in model.model.layers]
        assert all(type(each) is type(resident.model.layers[0].mlp.up_proj.weight) for each in weights)
        assert all(each.device == each.qdata.device for each in weights)
        assert handle.streamed_bytes > 3 * weights[0].qdata.nbytes
    assert all(each.device.type == each.qdata.device.type == "cpu" for each in weights)
    assert same(generate(model), generate(resident.cpu()))


def small_vae(diffusers):
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, sample_size=8).eval()


def dit(diffusers):
    """It calls a submodule of its first block again, after the last."""
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=5, sample_size=8, out_channels=8
    )
    vae = small_vae(diffusers)

    def run(transformer):
        pipeline = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
        return pipeline.to(transformer.device)([1, 7], num_inference_steps=3, output_type="np").images

    return model, run


def flux(diffusers):
    """Two lists, of blocks of two sizes."""
    sizes = {
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "axes_dims_rope": (4, 4, 8),
        "in_channels": 16,
    }
    model = diffusers.FluxTransformer2DModel(
        num_layers=3, num_single_layers=4, joint_attention_dim=8, pooled_projection_dim=8, **sizes
    )
    vae = small_vae(diffusers)

    def run(transformer):
        scheduler, device = diffusers.FlowMatchEulerDiscreteScheduler(), transformer.device
        pipeline = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)
        text = {
            "prompt_embeds": torch.rand(1, 4, 8).to(device),
            "pooled_prompt_embeds": torch.rand(1, 8).to(device),
        }
        return pipeline.to(device)(
            **text, height=8, width=8, num_inference_steps=3, output_type="latent"
        ).images

    return model, run


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
        norm_num_groups=4,
    )
    vae = small_vae(diffusers)

    def run(unet):
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        pipeline = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None)
        text = {
            name: torch.rand(1, 4, 8).to(unet.device) for name in ("prompt_embeds", "negative_prompt_embeds")
        }
        return pipeline.to(unet.device)(**text, num_inference_steps=3, output_type="np").images

    return model, run


@on_each_device
@pytest.mark.parametrize("build", [dit, flux, unet])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_random_model_within_its_pipeline(device, build, share):
    torch.manual_seed(0)
    model, run = build(require("diffusers"))
    images = Pair(model.eval(), device, share).check(lambda each: torch.as_tensor(run(each)))
    assert images.isfinite().all() and images.std() > 0
