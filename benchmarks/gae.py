"""`gae` beside rlax and TorchRL. The inputs have no truncation, which rlax cannot express."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.recurrences import DISCOUNT, LAMBDA, with_associative_scan, with_rlax
from benchmarks.timing import can_run, race, report, seconds
from benchmarks.torch_device import can_run_torch, finished, to_numpy, to_torch

WORKLOADS = {"gae-wide": (128, 8192), "gae-long": (1024, 1024), "gae-stream": (2**20, 1)}


def ours(rewards: Any, values: Any, next_values: Any, terminated: Any, truncated: Any) -> Any:
    ends = {"terminated": terminated, "truncated": truncated}
    return ja.gae(
        rewards, values=values, next_values=next_values, discount=DISCOUNT, lambda_=LAMBDA, **ends
    )


def one_pass(rewards: Any, values: Any, next_values: Any, terminated: Any, truncated: Any) -> Any:
    difference = rewards + jnp.where(terminated | truncated, 0, next_values) - values
    return difference, difference + values


def compare(name: str, with_targets: bool) -> None:
    rng, (length, lanes) = np.random.default_rng(0), WORKLOADS[name]
    rewards, values = (rng.random((length + extra, lanes), np.float32) for extra in (0, 1))
    ends = rng.random((length, lanes)) < 0.02
    arrays = (rewards, values[:-1], values[1:], ends, np.zeros_like(ends))
    discounted = (rewards, np.float32(DISCOUNT) * ~ends, values)

    def jitted(function: Callable[..., Any], inputs: Any) -> Callable[[], Any]:
        compiled = jax.jit(lambda *x: function(*x)[: 1 + with_targets])
        inputs = [jnp.asarray(x) for x in inputs]
        return lambda: compiled(*inputs)

    contenders = {"jaxagents": jitted(ours, arrays)}
    if can_run("rlax in gae", "rlax"):
        contenders["rlax"] = jitted(with_rlax, discounted)
    # On a CPU this is the slower peer, so it only stands in for rlax.
    if jax.default_backend() != "cpu" or "rlax" not in contenders:
        contenders["lax.associative_scan"] = jitted(with_associative_scan, discounted)
    if with_targets and can_run_torch("TorchRL in gae", "torchrl"):  # It always gives both.
        from torchrl.objectives.value.functional import vec_generalized_advantage_estimate

        r, v, later, done = (to_torch(x.T)[..., None] for x in arrays[:4])
        contenders["TorchRL"] = lambda: [
            x[..., 0].T
            for x in finished(
                vec_generalized_advantage_estimate(DISCOUNT, LAMBDA, v, later, r, done)
            )
        ]
    first_call = seconds(contenders["jaxagents"])
    for peer in contenders.values():
        np.testing.assert_allclose(
            [to_numpy(x) for x in peer()], contenders["jaxagents"](), atol=1e-3
        )
    contenders["floor: one elementwise pass"] = jitted(one_pass, arrays)
    report(name + ", with targets" * with_targets, race(contenders), first_call)


def main() -> None:
    for with_targets in (False, True):
        for name in WORKLOADS:
            compare(name, with_targets)
