"""A GRU's forward and backward pass over episodes of uneven length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jaxagents as ja
from benchmarks.timing import race, report, seconds
from benchmarks.torch_device import DEVICE, can_run_torch, to_numpy, to_torch

INPUTS, HIDDEN, EPISODES, LONGEST = 32, 128, 256, 500
CELL = nn.GRUCell(HIDDEN)


@jax.jit
@jax.value_and_grad
def in_lanes(params: Any, lanes: ja.Steps) -> jax.Array:
    blank = jnp.zeros((lanes.valid.shape[1], HIDDEN))
    flags = {"is_first": lanes.is_first, "valid": lanes.valid}
    _, outputs = ja.unroll(
        CELL.bind({"params": params}), blank, lanes.observation, initial_carry=blank, **flags
    )
    return (outputs**2).sum()


@jax.jit
@jax.value_and_grad
def padded(params: Any, inputs: jax.Array, valid: jax.Array | None = None) -> jax.Array:
    outputs = nn.RNN(CELL, time_major=True).apply({"params": {"cell": params}}, inputs)
    return ((outputs if valid is None else jnp.where(valid[..., None], outputs, 0)) ** 2).sum()


def with_torch(params: Any, inputs: np.ndarray, lengths: np.ndarray) -> Callable[[], Any]:
    """The same weights, on a packed sequence."""
    import torch

    gru = torch.nn.GRU(INPUTS, HIDDEN)
    for side in "ih":
        layers = [params[side + gate] for gate in "rzn"]
        weight = np.concatenate([layer["kernel"].T for layer in layers])
        bias = np.concatenate([layer.get("bias", np.zeros(HIDDEN, np.float32)) for layer in layers])
        getattr(gru, f"weight_{side}h_l0").data = torch.tensor(weight)
        getattr(gru, f"bias_{side}h_l0").data = torch.tensor(bias)
    gru.to(DEVICE)
    packed = torch.nn.utils.rnn.pack_padded_sequence(
        to_torch(inputs), lengths.tolist(), enforce_sorted=False
    )

    def call() -> tuple[float, Any]:
        gru.zero_grad()
        loss = (gru(packed)[0].data ** 2).sum()
        loss.backward()
        return loss.item(), {"hn": {"kernel": to_numpy(gru.weight_hh_l0.grad[-HIDDEN:].T)}}

    return call


def main() -> None:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.5, 1, EPISODES).clip(1, LONGEST).astype(int)
    valid = np.arange(lengths.max())[:, None] < lengths
    inputs = rng.standard_normal((*valid.shape, INPUTS), np.float32) * valid[..., None]
    steps = ja.Steps(inputs, None, np.zeros(valid.shape), np.zeros_like(valid), valid=valid)
    params = CELL.init(jax.random.key(0), jnp.zeros(HIDDEN), jnp.zeros(INPUTS))["params"]
    lanes = ja.to_lanes(steps, length=len(valid))
    dense = jnp.asarray(
        rng.standard_normal((len(valid), round(valid.sum() / len(valid)), INPUTS), np.float32)
    )
    contenders = {
        "jaxagents": lambda: in_lanes(params, lanes),
        "padded Flax": lambda: padded(params, steps.observation, steps.valid),
    }
    first_call = seconds(contenders["jaxagents"])
    # A GPU multiplies in fewer bits unless told otherwise, which is too coarse for the check.
    with jax.default_matmul_precision("highest"):
        results = [peer() for peer in contenders.values()]
    if can_run_torch("PyTorch in recurrent"):
        from torch.backends import cudnn

        contenders["packed PyTorch"] = with_torch(params, inputs, lengths)
        with cudnn.flags(True, allow_tf32=False):
            results.append(contenders["packed PyTorch"]())
    loss, grads = results[0]
    for their_loss, theirs in results:
        np.testing.assert_allclose(their_loss, loss, rtol=1e-4)
        np.testing.assert_allclose(
            theirs["hn"]["kernel"], grads["hn"]["kernel"], rtol=1e-3, atol=0.1
        )
    contenders["floor: Flax, no padding"] = lambda: padded(params, dense)
    contenders["jaxagents: to_lanes alone"] = lambda: ja.to_lanes(steps, length=len(valid))
    report("recurrent", race(contenders, burst=0.5), first_call)
    print(f"    the lanes are {lanes.valid.mean():.1%} full, the padded batch {valid.mean():.1%}")
