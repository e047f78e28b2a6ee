"""Exports name the device and context as SYCL does. `make test-dpctl` runs these."""

import pytest

from tests.backends.level_zero.sycl_support import (
    TWO_GPUS,
    TWO_TILES,
    WITH_OPENCL,
    everywhere,
    in_child,
    on_both_adapters,
    on_first_adapter,
    on_one_rig,
    on_second_adapter,
)


def assert_ids_are_sycls_and_both_protocols_reach_the_devices(env, places):
    code = f"""
        import dpctl.memory
        tensors = dpnp_tensors()
        for name, place in {places}.items():
            engine = dm.Engine("level_zero:" + name)
            view = engine.upload(DATA)
            assert view.__dlpack_device__() == (14, place)
            tensor = tensors.from_dlpack(view)
            assert tensor.__dlpack_device__() == (14, place)
            assert tensors.asnumpy(tensor).tolist() == DATA.tolist()
            assert engine.from_dlpack(tensor).download().tolist() == DATA.tolist()
            for seen in (tensor, dpctl.memory.as_usm_memory(engine.allocate(8, "host"))):
                assert handle_of(seen.sycl_device) == engine.native.device
    """
    in_child(code, **env)


@on_both_adapters
@pytest.mark.parametrize(
    ("env", "places"),
    [
        (TWO_GPUS, {"0": 0, "1": 1}),
        (WITH_OPENCL | TWO_GPUS, {"0": 1, "1": 2}),
        (TWO_GPUS | {"ONEAPI_DEVICE_SELECTOR": "level_zero:1"}, {"1": 0}),
        (WITH_OPENCL | {"ONEAPI_DEVICE_SELECTOR": "*:*;!opencl:*"}, {"0": 0}),
    ],
    ids=["two", "opencl", "selected", "discarded"],
)
def test_a_gpu_has_its_place_in_sycls_list(env, places):
    assert_ids_are_sycls_and_both_protocols_reach_the_devices(env, places)


@on_first_adapter
@pytest.mark.parametrize(
    ("env", "places"),
    [
        (WITH_OPENCL, {"0.1": 1, "0.0": 1, "0": 1}),
        ({"ONEAPI_DEVICE_SELECTOR": "LEVEL_ZERO:0.*"}, {"0.0": 0, "0.1": 1}),
    ],
    ids=["opencl", "selected"],
)
def test_a_sub_device_has_its_parents_place_unless_the_selector_lists_it(env, places):
    assert_ids_are_sycls_and_both_protocols_reach_the_devices(TWO_TILES | env, places)


@on_one_rig
def test_a_hidden_gpu_is_named_as_no_other_and_still_reaches_the_host():
    code = """
        import dpctl.memory
        engine = dm.Engine("level_zero:0")
        view = engine.upload(DATA)
        with pytest.warns(RuntimeWarning, match="level_zero:0 is not in SYCL's device list"):
            assert view.__dlpack_device__() == (14, len(dpctl.get_devices()))
        with pytest.raises(dpctl.SyclDeviceCreationError):
            dpnp_tensors().from_dlpack(view)
        with pytest.raises(dm.UnsupportedError, match="ONEAPI_DEVICE_SELECTOR"):
            dpctl.memory.as_usm_memory(view)
        assert np.from_dlpack(view, device="cpu").tolist() == DATA.tolist()
        assert engine.from_dlpack(view).download().tolist() == DATA.tolist()
    """
    in_child(code, **TWO_GPUS, ONEAPI_DEVICE_SELECTOR="level_zero:1")


@on_one_rig
def test_sycl_is_never_loaded_for_us_and_is_started_only_by_an_export_to_the_device():
    code = """
        mapped = Path("/proc/self/maps").read_text
        engine = dm.Engine("level_zero")
        view = engine.upload(DATA)
        early = view.__sycl_usm_array_interface__
        assert view.__dlpack_device__() == (14, 0)
        assert "libsycl" not in mapped()

        import dpctl.memory
        np.from_dlpack(dm.Engine("level_zero").upload(DATA, "host"))
        assert "libsycl" in mapped() and "libur_adapter" not in mapped()
        assert view.__dlpack_device__() == (14, 1)
        assert handle_of(dpctl.SyclQueue(early["syclobj"]._get_capsule()).sycl_device) == engine.native.device
    """
    in_child(code, **WITH_OPENCL)


@on_one_rig
def test_later_exports_do_not_look_for_sycl_again():
    in_child("""
        from unittest import mock
        from dnnl_mem.drivers.level_zero import sycl_library
        view = dm.Engine("level_zero").upload(DATA)

        def assert_looks_only_at_first():
            view.__sycl_usm_array_interface__, view.__dlpack__()
            with mock.patch.object(sycl_library, "loaded", lambda: pytest.fail("looked again")):
                view.__sycl_usm_array_interface__, view.__dlpack__()

        assert_looks_only_at_first()
        import dpctl
        assert_looks_only_at_first()
    """)


@on_one_rig
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        *(("ONEAPI_DEVICE_SELECTOR", value) for value in ("", "level_zero", "gpu:0", "level_zero:gpu.0")),
        ("SYCL_DEVICE_ALLOWLIST", "level_zero"),
    ],
)
def test_a_setting_that_makes_sycl_throw_does_not_end_the_process(variable, value):
    code = f"""
        import dpctl
        view = dm.Engine("level_zero").upload(DATA)
        with pytest.warns(RuntimeWarning, match="{variable}"):
            assert view.__dlpack_device__() == (14, 0)
    """
    in_child(code, **{variable: value})


@on_second_adapter
def test_a_plain_engine_is_in_sycls_default_context():
    in_child("""
        import dpctl.memory
        tensors, engine, queue = dpnp_tensors(), dm.Engine(), dpctl.SyclQueue()
        assert engine.native.context == handle_of(queue.sycl_context)
        view = engine.upload(DATA)
        seen = dpctl.memory.as_usm_memory(view)
        theirs = dpctl.memory.MemoryUSMDevice(DATA.nbytes, queue=queue)
        assert seen.sycl_context == queue.sycl_context
        theirs.copy_from_device(seen)
        assert theirs.copy_to_host().tobytes() == DATA.tobytes()
        # dpnp exports only what is in the default context.
        assert engine.from_dlpack(tensors.asarray(view)).download().tolist() == DATA.tolist()
    """)


@on_first_adapter
def test_syclobj_is_the_default_context_only_for_an_engine_in_it():
    in_child("""
        import dpctl.memory
        default = dpctl.SyclQueue().sycl_context
        plain = dm.Engine()
        borrowed = dm.Engine.from_native("level_zero", context=handle_of(default), device=plain.native.device)
        assert dpctl.memory.as_usm_memory(borrowed.allocate(8)).sycl_context == default
        seen = dpctl.memory.as_usm_memory(plain.allocate(8)).sycl_context
        assert handle_of(seen) == plain.native.context != handle_of(default)
        assert dpctl.memory.as_usm_memory(dm.Engine().allocate(8)).sycl_context == seen
    """)


@on_both_adapters
def test_syclobj_follows_an_engine_into_a_context_of_the_users():
    code = """
        import dpctl.memory
        device = dpctl.SyclDevice("level_zero:1")
        for _ in range(3):
            context = dpctl.SyclContext([device])
            handles = {"context": handle_of(context), "device": handle_of(device)}
            assert handles["context"] != handle_of(device.sycl_platform.default_context)
            with dm.Engine.from_native("level_zero", **handles, owner=context) as engine:
                seen = dpctl.memory.as_usm_memory(engine.upload(DATA))
                assert handle_of(seen.sycl_context) == handles["context"]
                assert seen.copy_to_host().tobytes() == DATA.tobytes()
            del seen, engine, context
            gc.collect()
    """
    in_child(code, **TWO_GPUS)


@on_both_adapters
def test_syclobj_needs_no_default_context():
    code = """
        import dpctl.memory
        seen = dpctl.memory.as_usm_memory(dm.Engine().upload(DATA))
        assert seen.copy_to_host().tobytes() == DATA.tobytes()
    """
    in_child(code, SYCL_ENABLE_DEFAULT_CONTEXTS="0")


@everywhere
def test_a_context_of_our_own_outlives_the_engine_once_sycl_has_it():
    in_child("""
        import dpctl.memory
        from dnnl_mem.drivers.level_zero import discovery
        platform = discovery.devices()[0].platform
        # As on a driver from before default contexts.
        object.__setattr__(platform, "default_context", None)
        destroyed, destroy = [], platform.ze.zeContextDestroy
        platform.ze.zeContextDestroy = lambda handle: destroyed.append(handle) or destroy(handle)

        with dm.Engine() as lent, dm.Engine() as other:
            queue = dpctl.memory.as_usm_memory(lent.allocate(8)).sycl_queue
            assert handle_of(queue.sycl_context) == lent.native.context
            expected = [other.native.context]
        del lent, other
        gc.collect()
        assert destroyed == expected
        later = dpctl.memory.MemoryUSMDevice(DATA.nbytes, queue=queue)
        later.copy_from_host(DATA.view(np.uint8))
        assert later.copy_to_host().tobytes() == DATA.tobytes()
    """)
