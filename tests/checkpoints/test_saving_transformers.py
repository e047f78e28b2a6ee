"""Folders that we saved, judged by what transformers loads."""

import itertools
import os

import pytest

import dnnl_mem as dm
from tests.checkpoints.steps import kill_at_each_step
from tests.checkpoints.test_transformers import save
from tests.interop.helpers import pretrained
from tests.support import require

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.timeout(300)]


def weights_in(folder):
    model, report = require("transformers").AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return {name: tensor.float().numpy().tobytes() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("limit", [None, 1, 4000, 1 << 30])
@pytest.mark.parametrize("theirs", ["1GB", "4KB"])
def test_saving_over_a_folder_of_theirs(engine, tmp_path, theirs, limit):
    save(tmp_path / "old", 0, max_shard_size=theirs)
    save(tmp_path / "new", 1)
    path = tmp_path / "old" if limit else tmp_path / "old" / "model.safetensors"
    dm.save_safetensors(path, engine.load_safetensors(tmp_path / "new"), max_shard_bytes=limit)
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "new")


def test_a_published_model_in_a_snapshot_of_links(engine, tmp_path):
    source = pretrained("distilbert/distilgpt2")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(os.path.join(source, name))
    dm.save_safetensors(tmp_path, engine.load_safetensors(tmp_path), max_shard_bytes=100_000_000)
    assert len(list(tmp_path.glob("*.safetensors"))) == 4
    assert weights_in(tmp_path) == weights_in(source)


@pytest.mark.parametrize("kind", ["local", "fat"])
@pytest.mark.parametrize("sharded", [False, True], ids=["over a file", "over shards of the same names"])
def test_a_kill_at_each_step(tmp_path, sharded, kind):
    old, new = tmp_path / "old", tmp_path / "new"
    save(old, 0)
    save(new, 1)
    if sharded:
        dm.save_safetensors(old, dm.Engine("cpu").load_safetensors(old), max_shard_bytes=6000)
    saving = (
        f"dm.save_safetensors(folder, dm.Engine('cpu').load_safetensors({str(new)!r}), max_shard_bytes=6000)"
    )
    known = [weights_in(old), weights_in(new)]

    def outcome(folder):
        return ["old", "new"][known.index(weights_in(folder))]

    outcomes = [each for each, _ in itertools.groupby(map(outcome, kill_at_each_step(old, saving, kind)))]
    assert outcomes == ["old", "new"]
