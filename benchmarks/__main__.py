import argparse
import importlib

import jax

SUITES = [
    "pack",
    "gae",
    "recurrent",
    "replay",
    "ppo",
    "craftax",
    "host_step",
    "host_iterator",
    "offline",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {SUITES}; by default all")
suites = parser.parse_args().suites or SUITES
if unknown := set(suites) - set(SUITES):
    parser.error(f"unknown suites {sorted(unknown)}; choose from {SUITES}")
print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Above 1x, jaxagents is faster.")
for suite in suites:
    importlib.import_module(f"benchmarks.{suite}").main()
