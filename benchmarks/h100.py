"""Compiles a function for an H100 on any machine, and reads its cost from the compiled program.

Nothing runs, so these are counts and never timings. `benchmarks/run` installs the compiler.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

# An H100 SXM, in the terms of XLA's `GpuDeviceInfoProto`.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
# These only name or regroup arrays.
NO_KERNEL = re.compile(r"parameter|constant|(get-)?tuple.*|bitcast|after-all|opt-barrier")
_LOWERING = threading.Lock()


class Cost(NamedTuple):
    launches: int  # Kernels, copies and library calls.
    waits: int  # Where the host needs a result first: a branch, an open loop or a callback.
    temporary: int  # Bytes.
    written: int  # Bytes of results that do not reuse a donated argument.


def cost(function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Cost:
    """The arguments may be `ShapeDtypeStruct`s."""
    arguments = jax.eval_shape(lambda x: x, arguments)
    arguments = jax.tree.map(lambda x: x.update(sharding=_sharding()), arguments)
    lowered = _lowered(jax.jit(function, donate_argnums=donate), arguments)
    # Tuning each kernel's machine code is slow, and changes no count.
    compiled = lowered.compile({"xla_gpu_disable_gpuasm_optimizations": True})
    memory = compiled.memory_analysis()
    written = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Cost(*count(compiled.as_text()), memory.temp_size_in_bytes, written)


def count(program: str) -> tuple[int, int]:
    """The launches and waits in HLO text. An open loop counts once, and a branch at its worst."""
    computations: dict[str, list[str]] = {}
    for line in program.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
            lines = computations["ENTRY" if header[1] else header[2]] = []
        elif computations and line.startswith("  "):
            lines.append(line)

    def total(name: str) -> tuple[int, int]:
        costs = [instruction(line) for line in computations[name]]
        return sum(x for x, _ in costs), sum(x for _, x in costs)

    def instruction(line: str) -> tuple[int, int]:
        operation = re.findall(r"[)\]}] ([a-z-]+)\(", line)[0]
        if operation not in ("while", "call", "conditional"):
            calls_back = bool(re.search(r'custom_call_target="\w*callback', line))
            return int(not NO_KERNEL.fullmatch(operation)), int(calls_back)
        named = re.findall(r"(?:body|to_apply|_computations?)=(\{.*?\}|\S+)", line)
        launches, waits = max(map(total, re.findall(r"[\w.-]+", " ".join(named))))
        if trips := re.search(r"known_trip_count\W+n\W+(\d+)", line):
            return int(trips[1]) * launches, int(trips[1]) * waits
        return launches, waits + (operation != "call")

    return total("ENTRY")


def breaches(
    real: Cost, large: Cost, *, launches: int, waits: int, sequential: bool, held: float
) -> Iterator[str]:
    """How a call breaks its budget. `large` is at ten times the steps, with `held` bytes stored."""
    if real.launches > launches:
        yield f"{real.launches} launches, over its budget of {launches}"
    if real.waits > waits:
        yield f"the host waits {real.waits} times, over its budget of {waits}"
    if large.launches > (10.5 if sequential else 3) * max(real.launches, 2):
        yield f"{large.launches} launches at ten times the steps, up from {real.launches}"
    if large.temporary + large.written > held / 2:
        yield "it takes enough new memory to copy its buffer or data set"


def _lowered(program: Any, arguments: Any) -> Any:
    """JAX asks for a real GPU to attach a Python callback to. Compiling needs neither."""
    with _LOWERING, mock.patch("jax._src.interpreters.mlir.ModuleContext.get_backend") as backend:
        backend.return_value = None
        lowered = program.lower(*arguments)
    lowered._lowering.compile_args["host_callbacks"] = ()
    assert "xla_buffer_python" not in lowered.as_text(), "that callback would get device memory"
    return lowered


@functools.cache
def _sharding() -> jax.sharding.Sharding:
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = f'platform_name: "CUDA" dnn_version_info {{major: 9}} gpu_device_info {{{fields}}}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])
