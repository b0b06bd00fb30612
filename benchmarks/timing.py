"""Timing contenders side by side, and naming those that cannot run here."""

import time
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median
from typing import Any

import jax

Contenders = dict[str, Callable[[], Any]]
TIMES = "\N{MULTIPLICATION SIGN}"
_runs: dict[str, list[dict[str, float]]] = defaultdict(list)
_first_calls: dict[str, float] = {}
_skipped: dict[str, str] = {}


def skip(name: str, needs: str) -> None:
    """Names a peer or a workload that is left out, now and again under the table."""
    _skipped[name] = f"Skipped {name}: needs {needs}"
    print(_skipped[name], flush=True)


def can_run(name: str, *libraries: str) -> bool:
    """Whether these are installed; if not, skips `name`. No import is tried, so no error hides."""
    if missing := [library for library in libraries if find_spec(library) is None]:
        skip(name, ", ".join(missing))
    return not missing


def seconds(function: Callable[[], Any]) -> float:
    """The time to finish one call."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def race(contenders: Contenders, rounds: int = 7, burst: float = 0.15) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy spell on the machine hits them all."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, function in contenders.items():
            deadline = time.perf_counter() + burst
            while True:
                best[name] = min(best[name], seconds(function))
                if time.perf_counter() > deadline:
                    break
    return best


def report(workload: str, times: dict[str, float], first_call: float) -> None:
    """Prints each time, and how many times as fast as it `jaxagents` ran."""
    ours = times["jaxagents"]
    _runs[workload].append(times)
    _first_calls.setdefault(workload, first_call)  # Later runs may find it compiled.
    print(f"{workload}: {ours * 1e3:.3f} ms (first call {first_call:.2f} s)")
    for name, theirs in times.items():
        if name != "jaxagents":
            print(f"    {name:<28}{theirs * 1e3:>11.3f} ms {theirs / ours:>8.2f}x", flush=True)


def table() -> str:
    """All that was reported, in the form of docs/benchmarks.md, and all that was skipped."""
    header = ["Workload", "jaxagents", "Speed-up", "Range", "Other peers", "Floor", "First call"]
    rows = [header, ["---"] * len(header), *map(_row, _runs)]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *_skipped.values()])


def _row(workload: str) -> list[str]:
    runs = _runs[workload]
    times = {name: median(run[name] for run in runs) for name in runs[0]}
    peers = [name for name in times if not name.startswith(("jaxagents", "floor"))]
    peers.sort(key=times.__getitem__)
    ratios = {name: [run[name] / run["jaxagents"] for run in runs] for name in peers}
    speed_ups = [f"{_short(median(x))}{TIMES} {name}" for name, x in ratios.items()]
    ranges = [f"{_short(min(x))} to {_short(max(x))}" for x in ratios.values()]
    return [
        workload,
        f"{_short(times['jaxagents'] * 1e3)} ms",
        speed_ups[0] if peers else "no peer",
        ranges[0] if peers else "",
        ", ".join(speed_ups[1:]),
        "".join(f"{_short(x * 1e3)} ms" for name, x in times.items() if name.startswith("floor")),
        f"{_first_calls[workload]:.1f} s",
    ]


def _short(number: float) -> str:
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"
