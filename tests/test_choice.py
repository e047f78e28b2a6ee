"""Which device `Engine()` takes, and what it says of the others."""

import errno
import logging
import os
import types

import attrs
import pytest

import dnnl_mem as dm
from dnnl_mem.drivers import cpu, nodes, registry

INTEL, NVIDIA = "0x8086", "0x10de"


class Machine:
    """Device nodes and sysfs in a folder, and vendors' backends that list what they are told to."""

    def __init__(self, root):
        self.root, self.listed, self.started, self.refused = root, {}, [], {}
        self.minors = iter(range(128, 192))

    def plug(self, vendor, slot="0000:03:00.0", visible=True):
        name = f"renderD{next(self.minors)}"
        card, link = self.root / "sys/devices" / slot, self.root / "sys/class/drm" / name / "device"
        for folder in (card, link.parent, self.root / "dev/dri"):
            folder.mkdir(parents=True, exist_ok=True)
        (card / "vendor").write_text(f"{vendor}\n")
        link.symlink_to(card)
        paths = [self.root / "dev/dri" / name, *[self.root / "dev/nvidia0"] * (vendor == NVIDIA)]
        for path in paths if visible else ():
            path.touch()
        return paths[-1]

    def list(self, backend, integrated=False):
        found = self.listed.setdefault(backend, [])
        changes = {"name": f"{backend}:{len(found)}", "backend": backend, "integrated": integrated}
        found.append(attrs.evolve(cpu.list_devices()[0], **changes))

    def load(self, backend):
        def list_devices():
            self.started.append(backend)
            if backend not in self.listed:
                raise dm.DeviceNotFoundError(f"install the library of {backend}")
            return self.listed[backend]

        def open_device(name, _):
            return cpu.CpuDriver(next(info for info in self.listed[backend] if info.name == name))

        fake = types.SimpleNamespace(list_devices=list_devices, open_device=open_device)
        return cpu if backend == "cpu" else fake


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    machine, real_open = Machine(tmp_path), os.open

    def open_unless_refused(path, *args):
        if number := machine.refused.get(path):
            raise OSError(number, os.strerror(number))
        return real_open(path, *args)

    monkeypatch.setattr(os, "open", open_unless_refused)
    monkeypatch.setattr(nodes, "DEVICES", tmp_path / "dev")
    monkeypatch.setattr(nodes, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(registry, "load", machine.load)
    monkeypatch.setattr(registry, "_with_devices", set())
    monkeypatch.setattr(registry, "_started_by", dict.fromkeys(registry.BACKENDS, os.getpid()))
    for name in ("DNNL_MEM_DEVICE", *(entry.mask for entry in registry.BACKENDS.values() if entry.mask)):
        monkeypatch.delenv(name, raising=False)
    caplog.set_level(logging.INFO, "dnnl_mem")
    return machine


def chosen():
    driver = registry.open_device(None, None)
    driver.close()
    return driver.info.name


def test_a_laptop_takes_its_nvidia_card_before_its_integrated_gpu(machine, caplog):
    machine.plug(INTEL, "0000:00:02.0"), machine.plug(NVIDIA)
    machine.list("level_zero", integrated=True), machine.list("cuda")
    assert chosen() == "cuda:0"
    assert caplog.messages == ["using cuda:0 and not level_zero:0: a discrete device comes first"]
    assert [info.name for info in dm.devices()] == ["cuda:0", "level_zero:0", "cpu:0"]


def test_an_arc_card_comes_first_whatever_its_number_and_no_later_driver_starts(machine, caplog):
    machine.plug(NVIDIA)
    machine.list("level_zero", integrated=True), machine.list("level_zero"), machine.list("cuda")
    assert chosen() == "level_zero:1"
    assert set(machine.started) == {"level_zero"}
    assert "not a cuda device that this machine has: level_zero comes first" in caplog.text


def test_an_integrated_gpu_comes_before_the_cpu(machine):
    machine.plug(INTEL, "0000:00:02.0")
    machine.list("level_zero", integrated=True)
    assert chosen() == "level_zero:0"


@pytest.mark.parametrize(("vendor", "backend"), [(INTEL, "level_zero"), (NVIDIA, "cuda")])
def test_a_gpu_without_its_library_is_warned_of_at_the_users_line(machine, vendor, backend):
    machine.plug(vendor)
    with pytest.warns(RuntimeWarning, match=f"using cpu:0, .*install the library of {backend}") as caught:
        assert chosen() == "cpu:0"
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("vendor", "backend"), [(INTEL, "level_zero"), (NVIDIA, "cuda")])
@pytest.mark.parametrize(("group", "advice"), [("video", "join the video group"), ("root", "ask an admin")])
def test_a_node_that_the_user_may_not_open_is_named_with_its_group(
    machine, monkeypatch, vendor, backend, group, advice
):
    monkeypatch.setattr("pathlib.Path.group", lambda _: group)
    node = machine.plug(vendor)
    machine.refused[node] = errno.EACCES
    remedy = f"no permission to open {node}; {advice}"
    with pytest.warns(RuntimeWarning, match=remedy):
        assert chosen() == "cpu:0"
    with pytest.raises(dm.DeviceNotFoundError, match=remedy) as caught:
        dm.Engine(backend)
    assert "install" not in str(caught.value)


def test_a_card_that_a_scheduler_withholds_is_not_blamed_on_a_group(machine):
    machine.refused[machine.plug(NVIDIA)] = errno.EPERM
    with pytest.raises(dm.DeviceNotFoundError, match="install the library"):
        dm.Engine("cuda")


def test_a_card_that_the_driver_leaves_out_beside_an_integrated_gpu_is_warned_of(machine):
    machine.plug(INTEL, "0000:00:02.0"), machine.plug(INTEL)
    machine.list("level_zero", integrated=True)
    with pytest.warns(RuntimeWarning, match="may be too old for it"):
        assert chosen() == "level_zero:0"


def test_an_unusable_gpu_that_would_not_have_been_taken_is_only_logged(machine, caplog):
    machine.plug(INTEL, "0000:00:02.0"), machine.plug(NVIDIA)
    machine.list("cuda")
    assert chosen() == "cuda:0"
    assert "install the library of level_zero" in caplog.text


def test_a_gpu_that_the_user_hid_is_only_logged(machine, caplog, monkeypatch):
    machine.plug(NVIDIA)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert chosen() == "cpu:0"
    assert "CUDA_VISIBLE_DEVICES is set" in caplog.text


def test_nothing_is_said_of_another_vendors_gpu_or_of_one_outside_the_container(machine, caplog):
    machine.refused[machine.plug("0x1002")] = errno.EACCES
    machine.plug(INTEL, "0000:04:00.0", visible=False)
    assert (chosen(), caplog.messages) == ("cpu:0", [])


def test_a_device_that_was_asked_for_gets_no_warning(machine, monkeypatch):
    machine.plug(NVIDIA)
    monkeypatch.setenv("DNNL_MEM_DEVICE", "cpu")
    assert chosen() == "cpu:0"
