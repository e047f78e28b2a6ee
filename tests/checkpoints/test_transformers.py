"""Folders that transformers wrote, judged by what it loads; and published models, judged by safetensors."""

import itertools
import json
import os

import pytest

import dnnl_mem as dm
from tests.checkpoints.support import INDEX
from tests.interop.helpers import pretrained
from tests.support import require

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(300)]

SAVES = {
    "single": {},
    "few shards": {"max_shard_size": "4KB"},
    "many shards": {"max_shard_size": "2KB"},
    "variant": {"variant": "fp16"},
    "sharded variant": {"variant": "fp16", "max_shard_size": "4KB"},
}


def save(folder, seed, **options):
    transformers = require("transformers")
    require("torch").manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder, **options)


def assert_same_tensors(ours, theirs):
    torch = require("torch")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (f"torch.{ours[name].dtype}", ours[name].shape) == (str(tensor.dtype), tensor.shape), name
        assert ours[name].download().tobytes() == tensor.flatten().view(torch.uint8).numpy().tobytes(), name


def assert_loads_as_in_transformers(engine, folder, **options):
    theirs = require("transformers").LlamaForCausalLM.from_pretrained(folder, **options).state_dict()
    assert_same_tensors(engine.load_safetensors(folder), theirs)


@pytest.fixture(scope="module")
def cpu():
    with dm.Engine("cpu") as engine:
        yield engine


@pytest.mark.parametrize(
    "order", [*itertools.product(SAVES, repeat=2), *itertools.permutations(SAVES, 3)], ids=", ".join
)
def test_a_folder_that_was_saved_over(cpu, tmp_path, order):
    for seed, name in enumerate(order):
        save(tmp_path, seed, **SAVES[name])
        # Each save is a second after the last, however coarse the file system's clock.
        for path in tmp_path.iterdir():
            if path.stat().st_mtime > len(order):
                os.utime(path, (seed, seed))
    plain = [name for name in order if "variant" not in name]
    if not plain and order[-2:] == ("variant", "sharded variant"):
        with pytest.raises(dm.InvalidArgumentError, match=r"model\.fp16\.safetensors.*index\.fp16\.json"):
            cpu.load_safetensors(tmp_path)
        return
    if "single" in plain and plain[-1] != "single":
        with pytest.raises(dm.InvalidArgumentError, match=f"pass 'model.safetensors'.*pass '{INDEX}'"):
            cpu.load_safetensors(tmp_path)
        return
    assert_loads_as_in_transformers(cpu, tmp_path, variant=None if plain else "fp16")


@pytest.mark.parametrize(
    ("options", "weights"), [("variant", "model.fp16.safetensors"), ("few shards", INDEX)]
)
def test_weights_that_the_configuration_names(cpu, tmp_path, options, weights):
    save(tmp_path, 0)
    save(tmp_path, 1, **SAVES[options])
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "transformers_weights": weights}))
    assert_loads_as_in_transformers(cpu, tmp_path)


def test_a_tensor_that_the_index_leaves_out(cpu, tmp_path):
    save(tmp_path, 0, **SAVES["few shards"])
    index = json.loads((tmp_path / INDEX).read_text())
    del index["weight_map"]["model.norm.weight"]
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.warns(RuntimeWarning, match=r"model\.norm\.weight"):
        assert_loads_as_in_transformers(cpu, tmp_path)


@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50"]
)
def test_a_published_model_from_the_hub_cache(engine, model):
    folder = pretrained(model)
    theirs = require("safetensors.torch").load_file(f"{folder}/model.safetensors")
    assert_same_tensors(engine.load_safetensors(folder), theirs)
