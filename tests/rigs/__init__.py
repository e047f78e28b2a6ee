"""Environments that stand in for hardware. `python -m tests.rigs --help` tells how to run the tests in them.

A module here offers rigs through `RIGS: dict[str, Callable[[], Rig]]`. It may keep hooks and autouse
fixtures in a sibling `<module>_plugin.py`, named by `PYTEST_PLUGINS` in the rig's environment.
"""
