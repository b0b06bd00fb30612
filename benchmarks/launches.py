"""Kernel launches on an H100, counted by the compiler. It fails if a budget is broken."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import h100
from benchmarks.launch_workloads import LANES, ROWS, WORKLOADS, Call, Workload

Costs = dict[str, tuple[h100.Cost, h100.Cost]]  # At the real size, and at ten times the steps.


def measure(workload: Workload) -> tuple[h100.Cost, ...]:
    calls = map(workload.call, (ROWS, 10 * ROWS)[: 1 + workload.grows])
    costs = [h100.cost(x.function, *x.arguments, donate=x.donate) for x in calls]
    return costs[0], costs[-1]


def breaches(x: Workload, costs: Costs) -> Iterator[str]:
    if x.budget is not None:
        launches = costs[x.budget][0].launches if isinstance(x.budget, str) else x.budget
        limits = {"waits": x.waits, "sequential": x.sequential, "held": _held(x.call(10 * ROWS))}
        yield from h100.breaches(*costs[x.name], launches=launches, **limits)


def _held(call: Call) -> float:
    leaves = jax.tree.leaves(call.arguments[0])
    return max(x.size * x.dtype.itemsize for x in leaves) if call.holds else float("inf")


def main(*names: str) -> None:
    chosen = [x for x in WORKLOADS if x.name in names or not names]
    chosen += [x for x in WORKLOADS if x.name in {y.budget for y in chosen} and x not in chosen]
    print(f"Compiled for an H100, on {ROWS} x {LANES} steps. Nothing is timed.\n")
    print("| Call | Launches | Budget | At 10x the steps | Host waits | Temporary MB |")
    print("|---|---|---|---|---|---|")
    costs = {}
    with ThreadPoolExecutor(2) as pool:  # Compiling leaves Python's lock free.
        for x, (real, large) in zip(chosen, pool.map(measure, chosen), strict=True):
            costs[x.name] = real, large
            cells = [x.name, real.launches, x.budget or "(a peer)"]
            cells += [large.launches if x.grows else "", real.waits]
            print("|", " | ".join(map(str, cells)), f"| {real.temporary / 1e6:.1f} |", flush=True)
    if broken := [f"{x.name}: {breach}" for x in chosen for breach in breaches(x, costs)]:
        sys.exit("\n".join(broken))


if __name__ == "__main__":
    main(*sys.argv[1:])
