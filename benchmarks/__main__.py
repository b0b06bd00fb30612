"""Runs the timed benchmarks, and ends with their table. `benchmarks/run` installs the peers."""

import argparse
import importlib

import jax

from benchmarks.timing import table

NAMES = ["pack", "gae", "recurrent", "replay", "atari_replay", "ppo", "craftax", "host_step"]
NAMES += ["host_iterator", "offline", "shares"]

parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of {[*NAMES, 'launches']}; by default all")
parser.add_argument("--runs", type=int, default=1, help="the table gives their median and range")
arguments = parser.parse_args()
# `launches` needs a process of its own, which `benchmarks/run` has given it.
names = [name for name in arguments.names or NAMES if name != "launches"]
if unknown := set(names) - set(NAMES):
    parser.error(f"unknown benchmarks {sorted(unknown)}; choose from {[*NAMES, 'launches']}")
print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Above 1x, jaxagents is faster.")
for name in names * arguments.runs:
    importlib.import_module(f"benchmarks.{name}").main()
print("\n" + table())
