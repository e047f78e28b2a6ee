"""The Level Zero rigs: Intel's driver over a stand-in for the kernel's, and the fake."""

from tests.backends.level_zero import fake_rig, intel

RIGS = {**intel.RIGS, **fake_rig.RIGS}
