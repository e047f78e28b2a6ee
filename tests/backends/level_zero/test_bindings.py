"""Our declarations against Intel's headers, and the settings that need no driver."""

import ctypes
import re

import pytest

from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.level_zero import api, settings
from dnnl_mem.drivers.level_zero.settings import Residency
from dnnl_mem.errors import InvalidArgumentError
from tests.backends import headers
from tests.backends.level_zero import intel, intel_packages
from tests.support import run_python

HEADERS = ["stdbool.h", "level_zero/ze_api.h", "level_zero/loader/ze_loader.h"]
NONE, OWN, PEERS = Residency
TYPES = {
    "ze_driver_extension_properties_t": api.ExtensionProperties,
    "ze_group_count_t": api.GroupCount,
    "ze_copy_region_t": api.CopyRegion,
    **{tagged.__name__: tagged for tagged in api.Tagged.__subclasses__()},
}


def header_text():
    text = "".join((intel_packages.headers() / header).read_text() for header in HEADERS[1:])
    return re.sub(r"//.*|/\*[\s\S]*?\*/", "", text)


@pytest.mark.rig("fake_level_zero")
def test_sizes_offsets_and_constants_match_the_header():
    numbers = {name: value for name, value in vars(api).items() if name.isupper() and isinstance(value, int)}
    constants = {name if name.startswith("ZEL_") else f"ZE_{name}": value for name, value in numbers.items()}
    constants |= {f"ZE_RESULT_{result.name}": result for result in api.Result}
    for name, declared in TYPES.items():
        if issubclass(declared, api.Tagged):
            constants[f"ZE_STRUCTURE_TYPE_{name[3:-2].upper()}"] = declared.structure_type
    extension = api.USABLE_MEMORY_EXTENSION.decode()
    constants[f'__builtin_strcmp(ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME, "{extension}")'] = 0

    assert headers.mismatches(HEADERS, [intel_packages.headers()], types=TYPES, constants=constants) == []


@pytest.mark.rig("fake_level_zero")
def test_signatures_match_the_header():
    text, ours, theirs = header_text(), [], []
    for name, argument_types in api.SIGNATURES.items():
        result = r"\w+_handle_t" if name in api.RESULTS else "ze_result_t"
        parameters = re.search(rf"{result} ZE_APICALL\s+{name}\((.*?)\)", text, re.DOTALL)[1].split(",")
        assert len(parameters) == len(argument_types), name
        for parameter, declared in zip(parameters, argument_types, strict=True):
            c_type = re.sub(r"\w+$", "", parameter.strip())
            pointer = declared in (ctypes.c_void_p, ctypes.c_char_p)
            ours.append((name, ctypes.sizeof(declared), pointer))
            theirs.append((name, f"sizeof({c_type})", f"__builtin_classify_type(({c_type})0) == 5"))
    expressions = list({expression for _, *pair in theirs for expression in pair})
    values = headers.evaluate(HEADERS, [intel_packages.headers()], expressions)

    assert ours == [(name, values[size], bool(values[pointer])) for name, size, pointer in theirs]


@pytest.mark.parametrize("variable", ["UR_L0_USM_RESIDENT", "SYCL_PI_LEVEL_ZERO_USM_RESIDENT"])
@pytest.mark.parametrize(
    ("values", "host", "shared", "device"),
    [
        ([None, "", "abc", "4294967296", "9" * 5000], NONE, NONE, OWN),
        (["2", "0x2", "2xyz", " +2"], NONE, NONE, PEERS),
        (["0", "3", "-1", "0x", "08"], NONE, NONE, NONE),
        (["0x012"], NONE, OWN, PEERS),
        (["0x221", "0X221"], PEERS, PEERS, OWN),
        (["17"], NONE, OWN, OWN),
        (["222", "010"], NONE, NONE, NONE),
    ],
)
def test_residency_is_read_as_unified_runtime_reads_it(variable, values, host, shared, device):
    for value in values:
        environ = {} if value is None else {variable: value}
        assert settings.residency(environ) == {Kind.HOST: host, Kind.SHARED: shared, Kind.DEVICE: device}


@pytest.mark.parametrize(("value", "device"), [("2", PEERS), ("", OWN)])
def test_the_current_residency_variable_beats_the_legacy_one(value, device):
    environ = {"UR_L0_USM_RESIDENT": value, "SYCL_PI_LEVEL_ZERO_USM_RESIDENT": "0"}
    assert settings.residency(environ)[Kind.DEVICE] is device


def test_limits_are_relaxed_unless_turned_off():
    assert settings.relaxed_limits({})
    for value, relaxed in {"": True, "1": True, "10": True, "0": False, " 00 ": False}.items():
        assert settings.relaxed_limits({settings.RELAXED_LIMITS: value}) is relaxed
    with pytest.raises(InvalidArgumentError, match=f"{settings.RELAXED_LIMITS} is 'off'"):
        settings.relaxed_limits({settings.RELAXED_LIMITS: "off"})


@pytest.mark.rig("xe_discrete")
@pytest.mark.parametrize("leak", [False, True])
def test_the_rig_notices_a_leak(leak):
    code = f"""
        from dnnl_mem.drivers import base, level_zero
        driver = level_zero.open_device("level_zero:0", None)
        if {leak}:
            driver.allocate(base.Kind.DEVICE, 64)
        driver.close()
    """
    result = run_python(code, env={intel.LEAK_CHECKER: "1"})
    complaint = intel.complain_of_leaks(result.stdout + result.stderr)
    assert "LEAK = 1" in complaint if leak else complaint is None
