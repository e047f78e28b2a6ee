"""The examples that embed the library in a framework."""

import importlib.metadata
import os
import signal
import subprocess
import sys

import pytest

import dnnl_mem as dm
from tests.interop.helpers import pretrained, run_example
from tests.support import ROOT, require, unavailable

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["tied", "untied"])
def test_serving_a_random_llama_on_the_best_device(tmp_path, tied):
    transformers = require("transformers")
    require("torch").manual_seed(0)
    sizes = {"hidden_size": 72, "intermediate_size": 96, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=tied, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    moved, slept, updated, saved = run_example("serve_model.py", tmp_path).splitlines()
    assert slept.startswith("slept holding 0 MiB") and "transformers loads the folder" in saved
    assert moved.partition("generated")[2] != updated.partition("generated")[2]


def test_smollm2_in_a_third_of_its_size():
    placed, generated = run_example(
        "small_card.py", pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ).splitlines()
    assert "from 29 of 30 blocks" in placed and generated.endswith("in 85 MiB, as the whole model does")


def train_until_killed(checkpoint, step):
    """The lines of an endless run, which is killed once it has begun to save that step."""
    command = [sys.executable, ROOT / "examples/training.py", checkpoint, str(10**9)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            lines = [child.stdout.readline().rstrip() for _ in range(step + 1)]
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    return lines


def test_training_resumes_to_the_same_losses_after_a_kill(tmp_path):
    require("torch")
    checkpoint = tmp_path / "killed.safetensors"
    _, *killed = train_until_killed(checkpoint, 30)
    with dm.open_safetensors(checkpoint) as saved:
        done = int(saved.metadata["step"])
    assert done >= 20

    start, *resumed = run_example("training.py", checkpoint, done + 25).splitlines()
    _, *whole = run_example("training.py", tmp_path / "whole.safetensors", done + 25).splitlines()
    assert start.endswith(f"after step {done}")
    assert (killed, resumed) == (whole[:30], whole[done:])
    losses = [float(line.split()[-1]) for line in whole]
    assert len(losses) == done + 25 and losses[-1] < losses[0] / 2


def test_all_reduce():
    require("torch")
    assert run_example("all_reduce.py").count("holds the sum of 2 ranks") == 2


def test_tinygrad(device_name, monkeypatch, tmp_path):
    require("tinygrad")
    monkeypatch.setenv("DNNL_MEM_DEVICE", device_name)
    monkeypatch.setenv("PYTHONWARNINGS", "error::RuntimeWarning")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # It needs no compiler.
    monkeypatch.setenv("PATH", str(tmp_path))
    output = run_example("tinygrad_device.py")
    assert output.startswith(device_name) and "equal NumPy's" in output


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
