"""The parts of `offload` that need no framework: what is streamed, and how much may be pinned."""

import random

import pytest

from dnnl_mem.interop._offload.host_memory import spare_bytes
from dnnl_mem.interop._offload.plan import least_room, plan

MIB, GIB = 1 << 20, 1 << 30
# The attention, feed-forward and normalization layers of a Llama.
LLAMA = [32 * MIB, 8 * MIB, 8 * MIB, 32 * MIB, 112 * MIB, 112 * MIB, 112 * MIB, 8192, 8192]
BLOCK = sum(LLAMA)


def streamed(chosen):
    return [part.nbytes for part in chosen.parts]


def on_the_device(blocks, chosen):
    parts = [sum(layers[at] for at in part.layers) for layers, part in zip(blocks, chosen.parts, strict=True)]
    assert parts == streamed(chosen)
    return sum(map(sum, blocks)) - sum(parts) + chosen.slots * max(parts, default=0)


def step(chosen, compute):
    """How long a step takes, in the time that the link needs for a byte, if each block computes this long."""
    link = device = 0
    released = [0] * chosen.slots
    for nbytes in streamed(chosen):
        if nbytes:
            link = max(link, released.pop(0)) + nbytes
            device = max(device, link)
            released.append(device + compute)
        device += compute
    return device


@pytest.mark.parametrize("seed", range(40))
def test_any_room_from_the_least_is_kept_to(seed):
    rng = random.Random(seed)
    sizes = [512 * rng.choice([1, 2, 3, 50, 400, rng.randrange(1, 3000)]) for _ in range(6)]
    blocks = [rng.choices(sizes, k=rng.randrange(6)) for _ in range(rng.randrange(1, 12))]
    least, total = least_room(blocks), sum(map(sum, blocks))
    for room in (least, total, max(least, total - 1), *(rng.randint(least, total) for _ in range(20))):
        chosen = plan(blocks, room)
        assert on_the_device(blocks, chosen) <= room
        assert any(streamed(chosen)) == bool(chosen.slots) == (room < total)


def test_less_than_the_least_has_no_plan():
    with pytest.raises(ValueError, match="does not fit"):
        plan([LLAMA] * 4, BLOCK - 1)


@pytest.mark.parametrize(("room", "slots", "first"), [(1, 1, BLOCK), (2, 2, BLOCK), (3, 2, 0)])
def test_what_the_smallest_budgets_buy(room, slots, first):
    chosen = plan([LLAMA] * 16, room * BLOCK)
    assert (chosen.slots, streamed(chosen)) == (slots, [first, *[BLOCK] * 15])


@pytest.mark.parametrize("tenths", range(30, 160, 5))
def test_from_three_blocks_up_little_but_the_last_blocks_compute_is_exposed(tenths):
    chosen = plan([LLAMA] * 16, BLOCK * tenths // 10)
    total = sum(streamed(chosen))
    # Whole blocks and two slots of their size would stream more.
    assert total <= (18 - tenths // 10) * BLOCK
    for share in (0.01, 0.5, 0.8, 1, 1.25, 2):
        compute = share * total / 16
        # Where copies and compute take about as long, parts of unequal size leave gaps in both.
        gaps = 1.07 if 0.5 < share < 2 else 1
        assert step(chosen, compute) <= gaps * (max(total, 16 * compute) + compute) + 1


def test_blocks_that_cannot_be_divided_are_resident_at_even_intervals():
    chosen = plan([[MIB]] * 16, 8 * MIB)
    assert "".join("s" if nbytes else "R" for nbytes in streamed(chosen)) == "RsRssRssRssRssRs"


def host(root, available, files, total=64 * GIB):
    meminfo = (
        f"MemTotal: {total >> 10} kB\nMemFree: 4 kB\nMemAvailable: {available >> 10} kB\nHugePages_Total: 0\n"
    )
    for name, text in {"proc/meminfo": meminfo, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")
    return root


def group(folder, limit, used, cache=0, high="max"):
    stat = f"anon 1\nfile {3 * cache}\nshmem {cache}\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
    values = {"memory.max": limit, "memory.high": high, "memory.current": used}
    return {f"sys/fs/cgroup/{folder}/{name}": f"{text}\n" for name, text in values.items()} | {
        f"sys/fs/cgroup/{folder}/memory.stat": stat
    }


def old_group(limit, used, cache):
    return {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n1:name=systemd:/\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{limit}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{used}\n",
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {cache}\n",
    }


OWN = {"proc/self/cgroup": "0::/\n"}
NESTED = {"proc/self/cgroup": "0::/jobs/a:b\n"}
HOSTS = {
    "no groups": ({}, 42),
    "no limit": (OWN | group("", "max", GIB), 42),
    "a container": (OWN | group("", 10 * GIB, 3 * GIB), 5),
    "its page cache": (OWN | group("", 10 * GIB, 9 * GIB, 6 * GIB), 5),
    "a full container": (OWN | group("", 10 * GIB, 9 * GIB), -1),
    "throttling": (OWN | group("", "max", GIB, high=5 * GIB), 3),
    "a parent's limit": (NESTED | group("jobs/a:b", 40 * GIB, GIB) | group("jobs", 20 * GIB, 12 * GIB), 4),
    "a limit above the host's": (OWN | group("", 500 * GIB, GIB), 42),
    "version 1": (old_group(10 * GIB, 5 * GIB, 2 * GIB), 5),
    "version 1 with no limit": (old_group((1 << 63) - 4096, 5 * GIB, 0), 42),
}


@pytest.mark.parametrize(("files", "gibibytes"), HOSTS.values(), ids=HOSTS)
def test_what_may_be_pinned(tmp_path, files, gibibytes):
    assert spare_bytes(host(tmp_path, 50 * GIB, files)) == gibibytes * GIB


def test_a_small_host_keeps_a_fifth(tmp_path):
    assert spare_bytes(host(tmp_path, 9 * GIB, {}, total=10 * GIB)) == 7 * GIB


def test_this_host_is_read():
    with open("/proc/meminfo") as file:
        total = int(file.readline().split()[1]) << 10
    assert -total < spare_bytes() < total
