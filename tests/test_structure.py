"""The package's shape: imports point one way, and only drivers know of vendors."""

import ast
import graphlib
import inspect
import re

import pytest

import dnnl_mem as dm
from tests.support import ROOT, run_python

# Highest first. A module belongs to the first layer that has a prefix of its name.
LAYERS = [
    ("cli", "__main__", "testing", "typing", "interop"),
    ("engine", "stream", "storage", "view", "map_manager", "memory_pool"),
    ("exchange", "ipc", "checkpoint"),
    ("core",),
    ("transfer",),
    ("layout",),
    ("pool",),
    ("runtime", "_checks"),
    ("drivers",),
    ("errors", "_os", "_interrupts", "_caller"),
]
VENDORS = ("level_zero", "cuda", "ascend", "cpu", "sim")
SOURCES = {
    ".".join(path.relative_to(ROOT / "dnnl_mem").with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "dnnl_mem").rglob("*.py"))
    if path != ROOT / "dnnl_mem" / "__init__.py"
}


VENDOR_WORDS = re.compile(
    r"(?<![a-z])(level.?zero|ze|cuda|nvidia|sycl|oneapi|xpu|intel|ascend|acl|npu|sim|cpu)(?![a-z])"
)
# The names that NumPy-like protocols, and Linux, fix for an attribute.
PROTOCOLS = {
    "__cuda_array_interface__",
    "__sycl_usm_array_interface__",
    "__cuda_stream__",
    "system.posix_acl_access",
}
# What `runtime/access.py` applies, as it shows in an attribute's name.
GATE_RULES = {
    "capture": r"\.(is_captured|refuse_capture|keep_in_graph|capture)$|^graphs\.",
    "checker": r"\.checker$",
    "sleep": r"\.sleep\.asleep$",
    "after": r"^(self\._)?after\.wait$",
    "frameworks": r"^undeclared\.(wait|order|follow|leaders|note_unmap)$",
    "users": r"^ordering\.(users|admit|submit_as_guest|note_work)$",
    "keeping": r"\.keep$",
}
# An allocation outlasts its call, and its quick way is inlined. The others set or show that a pool is asleep.
BESIDE_THE_GATE = {
    "engine": {"capture", "sleep"},
    "core.state": {"sleep"},
    "core.copying": {"sleep"},
    "pool.origin": {"checker"},
    "core.sleeping": {"sleep"},
    "memory_pool": {"sleep"},
    "pool.report": {"sleep"},
}


def nodes_that_run(node):
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)):
            yield child
            yield from nodes_that_run(child)


def tree_of(module):
    return ast.parse(SOURCES[module].read_text())


def imports_of(module, walk=nodes_that_run):
    found = set()
    for node in walk(tree_of(module)):
        if isinstance(node, ast.Import):
            found |= {
                alias.name.removeprefix("dnnl_mem.") for alias in node.names if "dnnl_mem" in alias.name
            }
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("dnnl_mem"):
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("dnnl_mem.")
                found.add(name if name in SOURCES else name.rpartition(".")[0])
    return found & SOURCES.keys()


def vendor_knowledge(tree):
    """The names and strings in code, docstrings aside, that mention a vendor."""
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    words = [
        value
        for node in ast.walk(tree)
        if node not in prose
        for _, value in ast.iter_fields(node)
        if isinstance(value, str) and value not in PROTOCOLS
    ]
    return [word for word in words if VENDOR_WORDS.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", word).lower())]


def layer_of(module):
    return next(
        depth
        for depth, prefixes in enumerate(LAYERS)
        if any(f"{module}.".startswith(f"{p}.") for p in prefixes)
    )


def test_imports_point_down_and_form_no_cycle():
    graph = {module: imports_of(module) for module in SOURCES}
    assert [(a, b) for a in graph for b in graph[a] if layer_of(b) < layer_of(a)] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_annotations_import_nothing_from_above():
    assert [(a, b) for a in SOURCES for b in imports_of(a, ast.walk) if layer_of(b) < layer_of(a)] == []


def public_names_in_code(source):
    """An annotation may name any public class, as `dm.Engine`, which is looked up only if someone asks."""
    nodes = list(ast.walk(ast.parse(source)))
    annotations = [getattr(node, field, None) for node in nodes for field in ("annotation", "returns")]
    in_annotations = {node for each in annotations if each for node in ast.walk(each)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and node not in in_annotations]
    return [node.attr for node in attributes if ast.unparse(node.value) == "dm"]


def test_only_front_ends_run_code_through_the_package():
    assert public_names_in_code("def f(x: dm.Pool) -> dm.Stream: dm.Engine()") == ["Engine"]
    assert [
        name for name in SOURCES if layer_of(name) and public_names_in_code(SOURCES[name].read_text())
    ] == []


def test_the_top_level_is_the_api():
    files = {path.stem for path in (ROOT / "dnnl_mem").glob("*.py")}
    assert files == {*LAYERS[1], *LAYERS[-1], "testing", "typing", "_checks", "__init__", "__main__"}
    assert {name for name in SOURCES if re.match(r"interop\.[a-z]", name)} == {
        "interop.torch",
        "interop.cupy",
    }


def rules_applied_in(source):
    """The gate's rules that a module's code touches."""
    names = {ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    return {rule for rule, pattern in GATE_RULES.items() if any(re.search(pattern, name) for name in names)}


def test_only_the_gate_applies_its_rules():
    above = [name for name in SOURCES if layer_of(name) < layer_of("runtime")]
    found = {name: rules for name in above if (rules := rules_applied_in(SOURCES[name].read_text()))}
    assert found == BESIDE_THE_GATE


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("if queue.is_captured(): pass", "capture"),
        ("driver.checker.touch()", "checker"),
        ("lease.origin.sleep.asleep", "sleep"),
        ("after.wait()", "after"),
        ("undeclared.follow(queue, leases, 1)", "frameworks"),
        ("ordering.users(lease)", "users"),
        ("queue.keep(staged)", "keeping"),
    ],
)
def test_a_rule_that_is_applied_by_hand_is_noticed(code, rule):
    assert rules_applied_in(code) == {rule}


def test_the_cutter_and_the_scheduler_need_no_engine():
    for module in ("transfer.ends", "transfer.cutter", "transfer.lanes", "transfer.scheduler"):
        assert not imports_of(module, ast.walk) & {"transfer.router", "core.state"}
    starting_workers = {name for name in SOURCES if "transfer.workers" in imports_of(name)}
    assert starting_workers == {
        "transfer.scheduler",
        "transfer.lanes",
        "transfer.contention",
        "checkpoint.locking",
    }


def test_queues_know_no_lease_and_placement_sees_only_integers():
    assert not imports_of("runtime.queue", ast.walk) & {"runtime.lease", "runtime.ordering"}
    for module in ("pool.placement", "pool.pages", "pool.segments", "pool.arena"):
        assert not imports_of(module, ast.walk) & {"runtime.queue", "runtime.lease", "runtime.ordering"}


@pytest.mark.parametrize(
    "module",
    # The one exception knows how each framework uses each vendor's device.
    [name for name in SOURCES if 0 < layer_of(name) < layer_of("drivers") and name != "exchange.frameworks"],
)
def test_nothing_above_the_drivers_knows_a_vendor(module):
    assert vendor_knowledge(tree_of(module)) == []
    drivers = {name.split(".")[1] for name in imports_of(module, ast.walk) if name.startswith("drivers.")}
    assert not drivers & {*VENDORS, "native", "host_memory", "host_walks"}


@pytest.mark.parametrize(
    "code",
    [
        'if driver.info.backend.startswith("cuda"): pass',
        'name = f"level_zero:gpu:{index}"',
        "on_host = family in (1, capsule.CUDA_HOST)",
        "from dnnl_mem.drivers.dialect import ONEAPI",
        "def sycl_interface(): pass",
        "isinstance(driver, CpuDriver)",
    ],
)
def test_vendor_knowledge_is_noticed(code):
    assert vendor_knowledge(ast.parse(code))


@pytest.mark.parametrize("module", [name for name in SOURCES if layer_of(name) < layer_of("drivers")])
def test_no_layer_probes_another_for_a_private_name(module):
    probes = re.findall(r"(?:has|get)attr\((?!self)[^,]+, \"_(?!_)\w+", SOURCES[module].read_text())
    assert probes == []


def test_public_signatures_have_real_types():
    owners = [value for name in dm.__all__ if inspect.isclass(value := getattr(dm, name))]
    members = {
        f"{owner.__name__}.{name}": getattr(member, "fget", member)
        for owner in owners
        for name, member in inspect.getmembers(owner)
        if name.endswith("__") or not name.startswith("_")
    }
    ours = {
        name: each for name, each in members.items() if "dnnl_mem" in str(getattr(each, "__module__", ""))
    }
    assert "Stream.copy" in ours
    vague = [
        name
        for name, each in ours.items()
        if re.search(r"\bAny\b", str(getattr(each, "__annotations__", "")))
    ]
    assert vague == []


def test_every_exported_name_resolves_and_nothing_else_does():
    assert all(getattr(dm, name).__name__ == name for name in dm.__all__)
    assert sorted(dir(dm)) == sorted([*dm.__all__, "__version__"])
    with pytest.raises(AttributeError, match="Region"):
        _ = dm.Region


def test_using_every_name_loads_no_backend_and_no_framework():
    result = run_python("""
        import sys, threading
        from dnnl_mem import *
        print(threading.active_count(), *sys.modules)
    """)
    threads, *modules = result.stdout.split()
    unwanted = {
        "torch",
        "cupy",
        "jax",
        "ml_dtypes",
        "dnnl_mem.interop",
        *(f"dnnl_mem.drivers.{v}" for v in VENDORS),
    }
    assert (threads, unwanted & set(modules)) == ("1", set())
