"""The long mode of the model test: `python -m tests.stress 1000000`."""

import argparse
import gc
import logging
import warnings
from collections import Counter

from tests.stress.machine import EPISODE_STEPS, run_episode

parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
parser.add_argument("operations", type=int, help=f"rounded up to whole episodes of {EPISODE_STEPS}")
parser.add_argument("--seed", type=int, default=0, help="that of the first episode")
arguments = parser.parse_args()

warnings.simplefilter("error")
# Injected failures are logged when they hit a cleanup.
logging.disable(logging.WARNING)
gc.freeze()
outcomes, episodes = Counter(), -(-arguments.operations // EPISODE_STEPS)
for done in range(1, episodes + 1):
    outcomes += run_episode(arguments.seed + done - 1)
    if done % 400 == 0 or done == episodes:
        print(f"{done * EPISODE_STEPS} operations passed", flush=True)
print(", ".join(f"{name}: {count}" for name, count in outcomes.most_common()))
