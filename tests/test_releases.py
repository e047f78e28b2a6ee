"""Programs written against the last release keep working."""

import pickle
import shutil

import pytest

import dnnl_mem as dm
from tests.public_api import PACKAGE, breaking_changes

# The handle of a null storage on `sim`, pickled by 0.1.0. It holds no secret and needs no exporter.
PICKLED_HANDLE = bytes.fromhex(
    "8004958d000000000000008c13646e6e6c5f6d656d2e6970632e68616e646c65948c0949706348616e646c65949394436164"
    "6d30310000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000"
    "000373696d000000000000000000000000066465766963650000000000000000000000000000000000002fb39f7e94859452"
    "942e"
)


def test_the_released_api_still_holds():
    assert breaking_changes(PACKAGE) == []


@pytest.mark.parametrize(
    ("file", "old", "new", "subject"),
    [
        ("__init__.py", '    "devices",\n', "", "devices"),
        ("testing.py", '"RaceWarning", ', "", "testing.RaceWarning"),
        ("storage.py", "def clone(", "def _clone(", "MemoryStorage.clone"),
        ("interop/cupy.py", ", *, pool: dm.Pool | None = None", "", "interop_cupy.allocator"),
        ("interop/torch.py", " | None = None)", ")", "interop_torch.attach"),
        ("engine.py", "_DEFAULT_STAGING_LIMIT = 1 << 30", "_DEFAULT_STAGING_LIMIT = 1", "Engine.__init__"),
        ("errors.py", "(Error, ValueError)", "(Error)", "InvalidArgumentError"),
    ],
)
def test_a_breaking_change_is_noticed(tmp_path, file, old, new, subject):
    package = shutil.copytree(PACKAGE, tmp_path / "dnnl_mem", ignore=shutil.ignore_patterns("__pycache__"))
    (package / file).write_text((package / file).read_text().replace(old, new))
    assert [change.partition(":")[0] for change in breaking_changes(package)] == [f"dnnl_mem.{subject}"]


def format_of(handle):
    _, (data,) = handle.__reduce__()
    return data[:4]


def test_a_released_handle_unpickles_and_opens_unless_its_format_was_renumbered(sim_engine):
    handle = pickle.loads(PICKLED_HANDLE)
    assert type(handle) is dm.IpcHandle
    if format_of(handle) == format_of(sim_engine.allocate(0).export_ipc()):
        assert sim_engine.open_ipc(handle).is_null
    else:
        with pytest.raises(dm.InvalidArgumentError, match="another version"):
            sim_engine.open_ipc(handle)
