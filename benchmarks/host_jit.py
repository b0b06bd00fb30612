"""The workloads of host-step, with `collect` under `jax.jit`."""

from benchmarks import host_step


def main() -> None:
    host_step.main(jit=True)
