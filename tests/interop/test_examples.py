"""The examples that embed the library in a framework."""

import importlib.metadata
import os

import pytest

from tests.interop.helpers import run_example
from tests.support import require, unavailable

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(300)]
MODEL = "distilbert/distilgpt2"


def assert_model_runs(folder):
    output = run_example("pretrained_model.py", folder)
    assert "the logits equal the stock loader's" in output
    assert output.endswith("0.00\n")


def test_a_pretrained_model():
    require("transformers")
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        unavailable(f"{MODEL} needs the model hub")
    try:
        folder = require("huggingface_hub").snapshot_download(
            MODEL, allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        unavailable(f"{MODEL} cannot be downloaded: {error}")
    assert_model_runs(folder)


@pytest.mark.gpu
def test_a_randomly_initialised_model_on_the_gpu(tmp_path):
    transformers = require("transformers")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2)).save_pretrained(tmp_path)
    assert_model_runs(tmp_path)


def test_training():
    require("torch")
    assert "equals plain PyTorch's" in run_example("training.py")


def test_all_reduce():
    require("torch")
    assert run_example("all_reduce.py").count("holds the sum of 2 ranks") == 2


def test_onednn():
    try:
        importlib.metadata.version("onednn-cpu-gomp")
    except importlib.metadata.PackageNotFoundError:
        unavailable("onednn-cpu-gomp is not installed; `make test` installs it on x86-64")
    assert run_example("onednn_primitives.py").count("agrees with NumPy") == 2


@pytest.mark.gpu
def test_gpu_frameworks():
    require("cupy")
    assert run_example("gpu_frameworks.py").splitlines() == [
        "torch doubled our tensor into our pool",
        "CuPy doubled our tensor into our pool",
        "JAX doubled our tensor into its own memory",
    ]
