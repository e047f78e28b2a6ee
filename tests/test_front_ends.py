"""The command and the framework modules use only what any user of the package may."""

import ast

import pytest

import dnnl_mem as dm
from tests.support import ROOT

FRONT_ENDS = {
    ".".join(path.relative_to(ROOT / "dnnl_mem").with_suffix("").parts): path
    for folder in ("cli", "interop")
    for path in sorted((ROOT / "dnnl_mem" / folder).rglob("*.py"))
}
# No public call sets CUDA's capture mode.
EXCEPTIONS = {"interop._mem_pool": {"dnnl_mem.drivers.cuda.context.relaxed"}}
TORCH_INTERNALS = {
    *("_C", "_DisableFuncTorch", "_python_dispatch", "_disable_current_modes", "_is_zerotensor", "_cdata"),
    *("_parameters", "_buffers", "_non_persistent_buffers_set", "_flat_weights", "_flat_weights_names"),
    *("_snapshot", "_accelerator_setAllocatorSettings", "_cuda_customAllocator", "_cuda_releasePool"),
    *(
        "_modules",
        "_apply",
        "_call_impl",
        "_base",
        "_version",
        "_nnz",
        "_make_subclass",
        "_set_conj",
        "_set_neg",
    ),
    *(
        "_storage_Use_Count",
        "_swap_tensor_impl",
        "_DisableTorchDispatch",
        "_autograd",
        "_top_saved_tensors_default_hooks",
    ),
}
NAMED_TUPLE_METHODS = {"_asdict", "_replace"}


def private_names(source, folder):
    """What the code imports from the rest of the package, and the private attributes that are not its own."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    found = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name = parent + alias.name
                is_allowed = name.startswith(f"dnnl_mem.{folder}.") or ast.unparse(alias) == "dnnl_mem as dm"
                if name.startswith(("dnnl_mem", ".")) and not is_allowed:
                    found.add(name)
        elif isinstance(node, ast.Attribute) and not node.attr.endswith("__"):
            owner = ast.unparse(node.value)
            if owner == "self":
                own.add(node.attr)
            elif node.attr not in (*dm.__all__, "typing") if owner == "dm" else node.attr.startswith("_"):
                found.add(node.attr)
    return found - own - TORCH_INTERNALS - NAMED_TUPLE_METHODS


@pytest.mark.parametrize("module", FRONT_ENDS)
def test_a_front_end_uses_only_public_names(module):
    found = private_names(FRONT_ENDS[module].read_text(), module.partition(".")[0])
    assert found == EXCEPTIONS.get(module, set())


@pytest.mark.parametrize(
    "code",
    [
        "from dnnl_mem.drivers import registry",
        "from dnnl_mem import _checks",
        "from ..transfer import mover",
        "import dnnl_mem.core.state",
        "import dnnl_mem",
        "dm.drivers.registry.BACKENDS",
        "engine._open_core().driver",
        "self._view._region",
    ],
)
def test_a_private_name_is_noticed(code):
    assert private_names(code, "cli")
