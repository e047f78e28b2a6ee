"""Two cards under Intel's driver: what it imports, what it remembers, and boards that corrupt peer copies."""

import contextlib
import gc
import json
import logging

import numpy as np
import pytest

import dnnl_mem as dm
from dnnl_mem.cli import layout_trips, main
from dnnl_mem.drivers import peers
from tests.backends.level_zero.support import on_two_cards
from tests.helpers import MIB, assert_same, noise
from tests.support import run_python

pytestmark = on_two_cards

SEVERAL_PAGES = 5 * MIB


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.setattr(peers, "_verdicts", {})
    with dm.Engine("level_zero:0") as first, dm.Engine("level_zero:1") as second:
        yield first, second


@pytest.fixture
def corrupting(xe):
    xe.corrupt_peer_copies(True)
    yield
    xe.corrupt_peer_copies(False)


def test_a_second_engine_imports_nothing_and_a_sleep_frees_the_card(xe):
    gc.collect()
    with dm.Engine("level_zero:0") as first, dm.Pool(first, virtual_memory=True) as pool:
        held, imported = [first.allocate(64 * MIB, pool=each) for each in (pool, None)], xe.imported_bytes(1)
        with dm.Engine("level_zero:1"):
            held.append(first.allocate(64 * MIB))
            assert xe.imported_bytes(1) == imported
            awake = xe.device_bytes(0)
            pool.sleep(keep=False)
            assert xe.device_bytes(0) <= awake - 64 * MIB


@pytest.mark.parametrize("residency", ["", "0x001", "0x002"])
@pytest.mark.parametrize("both_paged", [False, True])
def test_pages_cross_on_the_peers_stream_before_and_after_a_sleep(monkeypatch, residency, both_paged):
    monkeypatch.setenv("UR_L0_USM_RESIDENT", residency)
    with dm.Engine("level_zero:0") as first, dm.Engine("level_zero:1") as second:
        with dm.Pool(first, virtual_memory=True) as pages, dm.Pool(second, virtual_memory=both_paged) as pool:
            source, target = (each.engine.empty(SEVERAL_PAGES, "u1", pool=each) for each in (pages, pool))
            for seed in range(2):
                first.service_stream.copy(source, noise(SEVERAL_PAGES, seed))
                second.service_stream.copy(target, source)
                assert_same(target.download(), noise(SEVERAL_PAGES, seed))
                pages.sleep()
                pages.wake()


@pytest.mark.parametrize("virtual_memory", [False, True])
def test_a_copy_is_one_command_if_either_card_may_make_it(cards, xe, virtual_memory):
    first, second = cards
    with dm.Pool(first, virtual_memory=virtual_memory) as pool:
        source, target = first.upload(noise(SEVERAL_PAGES), pool=pool), second.empty(SEVERAL_PAGES, "u1")
        second.service_stream.copy(target, source)
        before = xe.copies()
        second.service_stream.copy(target, source)
        assert xe.copies() - before == 1


def test_another_cards_pages_cannot_be_borrowed(cards):
    first, second = cards
    with dm.Pool(first, virtual_memory=True) as pool:
        paged, plain = (first.upload(noise(SEVERAL_PAGES), pool=each) for each in (pool, None))
        loans = [
            second.wrap(each.data_handle, SEVERAL_PAGES, owner=each).view("u1") for each in (plain, paged)
        ]
        assert_same(loans[0].download(), noise(SEVERAL_PAGES))
        with pytest.raises(dm.MapError, match="cannot safely reach"):
            loans[1].download()
        for view in (plain, paged):
            with pytest.raises(BufferError, match="is on level_zero:0"):
                second.from_dlpack(view)


def test_work_on_a_peers_list_keeps_its_order_and_never_crosses(cards, xe, corrupting):
    first, second = cards
    values, imported = noise(SEVERAL_PAGES).reshape(-1, 1024), xe.imported_bytes(1)
    with dm.Pool(first, virtual_memory=True) as pool, dm.Stream(second) as theirs:
        source = first.upload(values, pool=pool)
        target = first.upload(np.zeros_like(values.T), pool=pool)
        with dm.Stream.from_native(first, theirs.native) as borrowed:
            with xe.hold(theirs.native):
                theirs.fill(second.allocate(MIB), 1)
                before = xe.copies()
                borrowed.copy(target, source.T)
                borrowed.fill(source, 3)
                assert not theirs.done() and xe.copies() == before
            theirs.wait()
            assert xe.copies() >= before + 3
        assert_same(target.download(), values.T)
        assert (source.download() == 3).all()
    assert xe.imported_bytes(1) - imported < MIB, "more than the driver's own counters"


def test_a_board_that_corrupts_is_found_out_once(cards, corrupting, caplog):
    first, second = cards
    source, target = first.upload(noise(MIB)), second.empty(MIB, "u1")
    with caplog.at_level(logging.INFO, "dnnl_mem"):
        for engine in (second, first):
            second.service_stream.fill(target, 0)
            engine.service_stream.copy(target, source)
            assert_same(target.download(), noise(MIB))
    assert caplog.text.count("gave wrong bytes") == 1
    assert second.wrap(source.data_handle, MIB, owner=source).kind is dm.Kind.UNKNOWN


@pytest.mark.parametrize("corrupt", [False, True])
def test_another_cards_shared_memory_opens_only_over_a_sound_link(cards, xe, corrupt):
    first, second = cards
    first.service_stream.copy(storage := first.allocate(MIB, shareable=True), noise(MIB))
    xe.corrupt_peer_copies(corrupt)
    try:
        with (
            pytest.raises(dm.UnsupportedError, match="on level_zero:0")
            if corrupt
            else contextlib.nullcontext()
        ):
            assert_same(second.open_ipc(storage.export_ipc()).view("u1").download(), noise(MIB))
    finally:
        xe.corrupt_peer_copies(False)


def check(capsys, monkeypatch):
    monkeypatch.setattr(layout_trips, "HUGE", 4 << 20)
    status = main(["check", "level_zero", "--json"])
    return status, {each["name"]: each for each in json.loads(capsys.readouterr().out)["checks"]}


def test_one_check_covers_both_cards_and_says_how_they_copy(cards, corrupting, capsys, monkeypatch):
    status, checks = check(capsys, monkeypatch)
    assert (status, checks["IPC"]["status"], checks["level_zero:1: IPC"]["status"]) == (0, "passed", "passed")
    assert "gave wrong bytes, so copies pass through the host" in checks["copies with level_zero:1"]["detail"]
    assert [name for name in checks if "pages with" in name] == ["pages with level_zero:1"]


def test_the_check_would_see_a_corrupt_copy(cards, corrupting, capsys, monkeypatch):
    monkeypatch.setattr(peers, "_passes_trial", lambda *_: True)
    monkeypatch.setattr("dnnl_mem.cli.round_trips.plan", lambda _, plan=dm.cli.round_trips.plan: plan(_)[-1:])
    status, checks = check(capsys, monkeypatch)
    failed = {name for name, each in checks.items() if each["status"] == "failed"}
    assert (status, failed) == (
        1,
        {f"{trip} with level_zero:1" for trip in ("copies", "large copies", "pages")},
    )


def test_a_user_outside_the_render_group_is_told_so_by_both_kinds_of_engine():
    code = """
        import pytest, dnnl_mem as dm
        remedy = "no permission to open /dev/dri/renderD128; join the render group"
        with pytest.raises(dm.DeviceNotFoundError, match=remedy):
            dm.Engine("level_zero")
        with pytest.warns(RuntimeWarning, match=remedy):
            assert dm.Engine().info.backend != "level_zero"
        from dnnl_mem.cli import main
        assert main(["check"]) == 1
    """
    result = run_python(code, env={"XE_EACCES": "1"})
    assert result.returncode == 0, result.stderr
    assert "FAILED   choice of device" in result.stdout
