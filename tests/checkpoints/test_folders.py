"""Which files a folder or an index stands for."""

import json
import os
import random

import pytest

from dnnl_mem import open_safetensors
from dnnl_mem.errors import InvalidArgumentError
from tests.checkpoints.support import (
    FIRST,
    INDEX,
    LFS_POINTER,
    SECOND,
    WEIGHT_MAP,
    assert_refused,
    contents,
    damaged,
    saved,
    write_index,
)

SINGLE, DIFFUSION = "model.safetensors", "diffusion_pytorch_model"


@pytest.fixture
def sharded(tmp_path):
    (tmp_path / FIRST).write_bytes(saved("a", "b"))
    (tmp_path / SECOND).write_bytes(saved("c"))
    write_index(tmp_path, WEIGHT_MAP)
    return tmp_path


def test_descriptors_close_and_errors_pass_when_the_body_raises(sharded):
    with pytest.raises(KeyError), open_safetensors(sharded) as checkpoint:
        raise KeyError
    shards = checkpoint._shards
    assert [shard.reader.path for shard in shards] == [sharded / FIRST, sharded / SECOND]
    for shard in shards:
        with pytest.raises(InvalidArgumentError, match="closed"):
            shard.reader.read(0, 1)


def test_an_index_its_folder_and_its_bare_shards_agree(sharded):
    expected = contents(sharded / FIRST) | contents(sharded / SECOND)
    assert set(expected) == set(WEIGHT_MAP)
    assert contents(str(sharded / INDEX)) == contents(sharded) == expected
    (sharded / INDEX).unlink()
    (sharded / f"._{FIRST}").write_bytes(b"\0\5\26\7")
    assert contents(sharded) == expected
    (sharded / SECOND).unlink()
    assert_refused(sharded, "only 1 of 2 shards")


def test_the_index_decides_what_a_folder_holds(sharded):
    (sharded / "consolidated.safetensors").write_bytes(saved("a", "z"))
    assert set(contents(sharded)) == set(WEIGHT_MAP)


def test_links_as_in_the_hugging_face_cache(sharded):
    snapshot = sharded / "snapshot"
    snapshot.mkdir()
    for number, name in enumerate([INDEX, FIRST, SECOND]):
        (sharded / name).rename(sharded / f"blob{number}")
        (snapshot / name).symlink_to(f"../blob{number}")
    assert set(contents(snapshot)) == set(contents(snapshot / INDEX)) == set(WEIGHT_MAP)
    (sharded / "blob0").unlink()
    assert_refused(snapshot, INDEX, "link to a missing file")


def series(stem, total, numbers=None, tail=""):
    numbers = range(1, total + 1) if numbers is None else numbers
    return [f"{stem}-{number:05}-of-{total:05}{tail}.safetensors" for number in numbers]


def fill(folder, entries):
    """A name is a file that holds one tensor of the same name. A pair is an index and its shards' names."""
    for second, entry in enumerate(entries):
        if isinstance(entry, str):
            (folder / entry).write_bytes(saved(entry))
        else:
            write_index(folder, {name: name for name in entry[1]}, entry[0])
        os.utime(folder / (entry if isinstance(entry, str) else entry[0]), (second, second))


def indexed(name, shards):
    return [(name, shards), *shards]


TWO, HALVES, DIFFUSION_TWO = series("model", 2), series("model.fp16", 2), series(DIFFUSION, 2)
FP16_INDEX, DIFFUSION_INDEX = "model.safetensors.index.fp16.json", f"{DIFFUSION}.safetensors.index.json"
CHOSEN = {
    "a single file after shards": ([*indexed(INDEX, TWO), SINGLE], [SINGLE]),
    "a bare index": ([SINGLE, (INDEX, TWO)], [SINGLE]),
    "an index of the single file alone": ([SINGLE, (INDEX, [SINGLE])], [SINGLE]),
    "the temporary files of a killed save": ([SINGLE, *indexed(INDEX, [".saving-1", ".saving-2"])], [SINGLE]),
    "a consolidated copy": ([SINGLE, "consolidated.safetensors"], [SINGLE]),
    "an adapter": ([SINGLE, "adapter_model.safetensors"], [SINGLE]),
    "a variant": ([SINGLE, "model.fp16.safetensors"], [SINGLE]),
    "a sharded variant": ([SINGLE, *indexed(FP16_INDEX, HALVES)], [SINGLE]),
    "two indexes": ([*indexed(INDEX, TWO), *indexed(FP16_INDEX, HALVES)], TWO),
    "an index and stale shards": ([*indexed(INDEX, TWO), *series("model", 3)], TWO),
    "only a variant": (["model.fp16.safetensors"], ["model.fp16.safetensors"]),
    "only a sharded variant": (indexed(FP16_INDEX, HALVES), HALVES),
    "a variant's bare index": (["model.fp16.safetensors", (FP16_INDEX, HALVES)], ["model.fp16.safetensors"]),
    "only an adapter": (["adapter_model.safetensors"], ["adapter_model.safetensors"]),
    "a series and an adapter": ([*TWO, "adapter_model.safetensors"], TWO),
    "a series and its variant": ([*TWO, *series("model", 2, tail=".fp16")], TWO),
    "a series from 0": (series("w", 2, [0, 1]), series("w", 2, [0, 1])),
    "a series from 0 to its total": (series("w", 2, [0, 1, 2]), series("w", 2, [0, 1, 2])),
    "a converted pickle": (["pytorch_model.bin", "pytorch_model.safetensors"], ["pytorch_model.safetensors"]),
    "diffusers' variants": (
        [f"{DIFFUSION}{variant}.safetensors" for variant in ("", ".fp16", ".non_ema")],
        [f"{DIFFUSION}.safetensors"],
    ),
    "diffusers' bare index": (
        [f"{DIFFUSION}.safetensors", (DIFFUSION_INDEX, DIFFUSION_TWO)],
        [f"{DIFFUSION}.safetensors"],
    ),
    "diffusers' shards": (
        [
            *indexed(DIFFUSION_INDEX, DIFFUSION_TWO),
            *indexed(f"{DIFFUSION}.safetensors.fp16.index.json", series(DIFFUSION, 2, tail=".fp16")),
            *series(DIFFUSION, 3),
        ],
        DIFFUSION_TWO,
    ),
}
REFUSED = {
    "unrelated files": (["a.safetensors", "b.safetensors"], ["'a.safetensors', 'b.safetensors'"]),
    "two variants": (["model.bf16.safetensors", *indexed(FP16_INDEX, HALVES)], ["model.bf16.", FP16_INDEX]),
    "two series": ([*TWO, *series("model", 3)], [FIRST, "00001-of-00003"]),
    "a series and part of another": ([*TWO, *series("model", 3, [3])], [FIRST, "00003-of-00003"]),
    "shards after a single file": (
        [SINGLE, *indexed(INDEX, TWO)],
        [f"pass {SINGLE!r}", f"pass {INDEX!r}", FIRST],
    ),
    "a series after a single file": ([SINGLE, *TWO], [f"pass {SINGLE!r}", FIRST, "folder of their own"]),
    "some shards after a single file": ([SINGLE, (INDEX, TWO), FIRST], [f"pass {SINGLE!r}", FIRST, "fetch"]),
    "an index that adds to the single file": (
        [(INDEX, [SINGLE, "mtp.safetensors"]), "mtp.safetensors", SINGLE],
        ["mtp.safetensors", f"pass {INDEX!r}"],
    ),
    "a gap": (series("model", 3, [0, 1, 3]), ["skip or repeat"]),
    "a repeat": ([FIRST, "model-1-of-2.safetensors"], ["skip or repeat"]),
    "a number past the total": (series("model", 2, [2, 3]), ["skip or repeat"]),
    "an index without its shards": (
        [(INDEX, TWO), "consolidated.safetensors"],
        [f"{FIRST!r} is missing", "pass one of ['consolidated.safetensors']"],
    ),
    "an adapter of a pickle": (
        ["pytorch_model.bin", "adapter_model.safetensors"],
        ["pytorch_model.bin", "pass 'adapter_model.safetensors'"],
    ),
    # diffusers takes the shards where transformers would take the file.
    "diffusers' file and shards": (
        [f"{DIFFUSION}.safetensors", *indexed(DIFFUSION_INDEX, DIFFUSION_TWO)],
        [f"'{DIFFUSION}.safetensors'", DIFFUSION_INDEX],
    ),
}


@pytest.mark.parametrize("case", CHOSEN)
def test_a_folder_gives_one_checkpoint(tmp_path, case):
    entries, expected = CHOSEN[case]
    fill(tmp_path, entries)
    assert list(contents(tmp_path)) == expected


@pytest.mark.parametrize("case", REFUSED)
def test_an_unclear_folder_is_refused_with_the_choices(tmp_path, case):
    entries, phrases = REFUSED[case]
    fill(tmp_path, entries)
    assert_refused(tmp_path, *phrases)


def test_a_single_file_and_shards_of_one_age_must_be_chosen_between(sharded):
    fill(sharded, [SINGLE])
    for path in sharded.iterdir():
        os.utime(path, (0, 0))
    assert_refused(sharded, f"pass {SINGLE!r}", f"pass {INDEX!r}")
    assert list(contents(sharded / SINGLE)) == [SINGLE]
    assert set(contents(sharded / INDEX)) == set(WEIGHT_MAP)


def refusal(path):
    with pytest.raises(InvalidArgumentError) as error:
        contents(path)
    return str(error.value)


@pytest.mark.parametrize("name", [INDEX, DIFFUSION_INDEX])
def test_an_index_of_another_build_is_refused_with_the_series_beside_it(tmp_path, name):
    fill(tmp_path, [(name, series(name.split(".")[0], 4)), *(shards := series(name.split(".")[0], 2))])
    message = refusal(tmp_path)
    assert str(shards) in message and "folder of their own" in message and "put it beside" not in message
    (own := tmp_path / "own").mkdir()
    for shard in shards:
        (tmp_path / shard).rename(own / shard)
    assert list(contents(own)) == shards


def test_only_what_would_load_is_offered(tmp_path):
    fill(tmp_path, [(INDEX, series("model", 4)), (FP16_INDEX, HALVES), FIRST, "ema.safetensors"])
    (tmp_path / "dangling.safetensors").symlink_to("absent")
    assert refusal(tmp_path).endswith("put it beside the index, or pass one of ['ema.safetensors']")


@pytest.mark.parametrize("others", [series("v", 2), ["pytorch_model.bin"]])
def test_nobody_is_told_to_pass_a_series(tmp_path, others):
    fill(tmp_path, [*series("w", 2), *others])
    assert refusal(tmp_path).partition(str(tmp_path))[2].count("pass") == 1
    assert_refused(tmp_path, "folder of their own, and pass that")


def test_a_series_that_holds_a_tensor_twice_needs_an_index(sharded):
    (sharded / SECOND).write_bytes(saved("b", "c"))
    write_index(sharded, {"a": FIRST, "c": SECOND})
    assert_refused(sharded, "no shard for tensor 'b'", FIRST, SECOND)
    (sharded / INDEX).unlink()
    assert_refused(sharded, "tensor 'b'", FIRST, SECOND)


@pytest.mark.parametrize(
    "overlay", ["a_overlay.safetensors", "overlay.safetensors", "in/overlay.safetensors"]
)
def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path, overlay):
    (tmp_path / "in").mkdir()
    (tmp_path / "base.safetensors").write_bytes(saved("a", "b"))
    (tmp_path / overlay).write_bytes(saved("b", value=7))
    write_index(tmp_path, {"a": "base.safetensors", "b": overlay})
    assert contents(tmp_path) == contents(tmp_path / "base.safetensors") | contents(tmp_path / overlay)


def test_a_tensor_that_only_a_shard_names_draws_a_warning(sharded):
    expected = contents(sharded)
    write_index(sharded, {"a": FIRST, "c": SECOND})
    with pytest.warns(RuntimeWarning, match=r"does not name \['b'\]") as caught:
        assert contents(sharded) == expected
    assert [warning.filename for warning in caught] == [contents.__code__.co_filename]


def configure(folder, weights):
    (folder / "config.json").write_text(json.dumps({"transformers_weights": weights}))


def test_the_configuration_may_name_the_weights(tmp_path):
    fill(tmp_path, [SINGLE, "ema.safetensors", *indexed("w.safetensors.index.json", series("w", 2))])
    for weights, expected in [
        ("ema.safetensors", ["ema.safetensors"]),
        ("w.safetensors.index.json", series("w", 2)),
        (None, [SINGLE]),
    ]:
        configure(tmp_path, weights)
        assert list(contents(tmp_path)) == expected


@pytest.mark.parametrize(
    ("weights", "phrases"),
    [
        ("absent.safetensors", ["is missing", SINGLE]),
        ("adapter_model.bin", ["neither", SINGLE]),
        (1, ["neither"]),
        (f"../{SINGLE}", ["outside"]),
    ],
)
def test_a_configuration_that_names_unusable_weights_is_refused(tmp_path, weights, phrases):
    fill(tmp_path, [SINGLE])
    configure(tmp_path, weights)
    assert_refused(tmp_path, "config.json", *phrases)


@pytest.mark.parametrize("text", ["", "[]", "{'not': json}", '{"inner": {"transformers_weights": 1}}'])
def test_any_other_configuration_is_ignored(tmp_path, text):
    fill(tmp_path, [SINGLE])
    (tmp_path / "config.json").write_text(text)
    assert list(contents(tmp_path)) == [SINGLE]


def test_a_folder_of_checkpoints_names_them(tmp_path):
    for part in ("unet", "vae"):
        (tmp_path / part).mkdir()
        fill(tmp_path / part, [f"{DIFFUSION}.safetensors"])
    assert_refused(tmp_path, "pass one of its folders ['unet', 'vae']")


def test_a_folder_with_no_checkpoint_says_what_it_has(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(tmp_path, "no .safetensors file", "pytorch_model.bin")


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({**WEIGHT_MAP, "b": SECOND}, f"gives {SECOND!r} for tensor 'b', which lies in [{FIRST!r}]"),
        ({**WEIGHT_MAP, "d": "other.safetensors"}, "'other.safetensors' is missing"),
        ({**WEIGHT_MAP, "d": SECOND}, "names ['d'], which no shard holds"),
        ({"a": "nul\0"}, "is missing"),
        ({"a": "long" * 2000}, "is missing"),
        ({"a": f"../{FIRST}"}, "outside"),
        ({"a": f"/{FIRST}"}, "outside"),
        ({"a": 1}, "not a name"),
        ({}, "weight_map"),
        (None, "weight_map"),
    ],
)
def test_a_bad_index_is_named_with_its_cause(sharded, weight_map, cause):
    write_index(sharded, weight_map)
    assert_refused(sharded, INDEX, cause)


def test_an_index_may_begin_with_a_utf8_byte_order_mark(sharded):
    def tensors():
        return list(contents(sharded).items())

    plain = tensors()
    (sharded / INDEX).write_text((sharded / INDEX).read_text(), encoding="utf-8-sig")
    assert tensors() == plain != []


def test_an_index_in_utf16_is_refused(sharded):
    (sharded / INDEX).write_text((sharded / INDEX).read_text(), encoding="utf-16")
    assert_refused(sharded, INDEX, "byte-order mark")


@pytest.mark.parametrize("name", [INDEX, SECOND])
def test_any_file_of_a_checkpoint_may_be_an_lfs_pointer(sharded, name):
    (sharded / name).write_bytes(LFS_POINTER)
    assert_refused(sharded, name, "Git LFS pointer")


@pytest.mark.filterwarnings("ignore:.*same revision:RuntimeWarning")
def test_damaged_indexes_give_all_the_tensors_or_our_error(sharded):
    rng = random.Random(0)
    good, expected = (sharded / INDEX).read_bytes(), contents(sharded)
    refused = 0
    for _ in range(1000):
        (sharded / INDEX).write_bytes(damaged(rng, good))
        try:
            assert contents(sharded) == expected
        except InvalidArgumentError:
            refused += 1
    assert 100 < refused < 1000
