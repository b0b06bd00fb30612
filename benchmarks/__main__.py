"""Runs the timed benchmarks with whatever is installed. `benchmarks/run` installs the rest."""

import argparse
import importlib
import os

import jax

from benchmarks.timing import can_run, table

NAMES = ["pack", "gae", "recurrent", "replay", "atari_replay", "goals", "replay_memory", "ppo"]
NAMES += ["craftax", "resets", "host_step", "host_jit", "pool", "mujoco_ppo"]
NAMES += ["offline", "heads", "successors", "pqn", "running", "surface"]
# What our own side of a workload needs. Each workload asks for its peers itself.
NEEDS = {
    "ppo": ["gymnax", "matplotlib", "tqdm"],
    "craftax": ["craftax"],
    "host_step": ["gymnasium"],
    "host_jit": ["gymnasium"],
    "pool": ["envpool"],
    "mujoco_ppo": ["gymnasium", "mujoco", "imageio", "tqdm"],
    "pqn": ["gymnax", "matplotlib", "tqdm"],
    "successors": ["gymnax", "matplotlib", "tqdm"],
    "offline": ["minari", "h5py", "pyarrow", "PIL", "filelock"],
}

parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {[*NAMES, 'launches']}; by default all")
parser.add_argument("--runs", type=int, default=1, help="the table gives their median and range")
arguments = parser.parse_args()
# `launches` needs a process of its own, which `benchmarks/run` has given it.
names = [name for name in arguments.names or NAMES if name != "launches"]
if unknown := set(names) - set(NAMES):
    parser.error(f"unknown benchmarks {sorted(unknown)}; choose from {[*NAMES, 'launches']}")
# PyTorch and the processes that some workloads start share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
heading = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Above 1x, jaxagents is faster."
print(heading)
for name in names * arguments.runs:
    if can_run(name, *NEEDS.get(name, [])):
        importlib.import_module(f"benchmarks.{name}").main()
print(f"\n{heading}\n\n{table()}")
