import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxagents as ja


def rollout(seed, shape, ends=0.15):
    """Steps with every kind of boundary and NaN padding, and their successors by a plain loop."""
    rng = np.random.default_rng(seed)
    terminated, truncated, invalid, is_first = rng.random((4, *shape)) < ends
    seen, successor = rng.normal(size=(2, *shape, 2)).astype(np.float32)
    due = np.zeros((*shape, 2), np.float32)
    for t, *lane in np.ndindex(shape):
        here, after = (t, *lane), (t + 1, *lane)
        is_cut = truncated[here] or t + 1 == shape[0] or invalid[after] or is_first[after]
        if terminated[here] or invalid[here]:
            successor[here] = np.nan
            continue
        due[here] = successor[here] = successor[here] if is_cut else seen[after]
    seen[invalid] = np.nan
    options = {"next_observation": {"x": successor}, "valid": ~invalid, "is_first": is_first}
    return ja.Steps({"x": seen}, None, np.zeros(shape), terminated, truncated, **options), due


def next_values(steps, weight=3.0):
    def critic(seen):
        return weight * seen["x"]

    return ja.successor_values(critic, steps, critic(steps.observation))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(7, 4), (1, 4), (300,), (0, 4)])
def test_it_equals_the_critic_on_every_successor(shape, compiled):
    function = jax.jit(next_values) if compiled else next_values
    for seed, ends in enumerate([0, 0.15, 0.6, 1]):
        steps, due = rollout(seed, shape, ends)
        chex.assert_trees_all_close(function(steps), 3 * due)


def test_the_critic_sees_one_row_of_lanes_unless_runs_are_cut():
    def critic(seen):
        sizes.append(len(seen["x"]))
        return seen["x"][:, 0]

    steps, sizes = rollout(0, (32, 4), 0)[0], []
    ja.successor_values(critic, steps, np.zeros((32, 4)))
    assert sizes == [4]


def test_it_is_mapped_and_is_a_constant_to_grad(x64):
    (one, first), (other, second) = rollout(1, (7, 4)), rollout(2, (7, 4), 0.4)
    both = jax.tree.map(lambda *x: jnp.stack(x), one, other)
    found = jax.vmap(next_values)(both, jnp.float32([1, 2]))
    chex.assert_trees_all_close(found, np.stack([first, 2 * second]))
    slope = jax.grad(lambda w, steps: w * next_values(steps, w).sum())
    for function in (slope, jax.jit(slope)):
        np.testing.assert_allclose(function(jnp.float32(1), one), first.sum(), rtol=1e-5)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_sharded_lanes_exchange_no_rows(way):
    steps, due = rollout(1, (7, 4))
    kind, lanes = AxisType.Auto if way == "auto" else AxisType.Explicit, jax.P(None, "x")
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    function = next_values
    if way == "shard_map":
        function = jax.shard_map(next_values, mesh=mesh, in_specs=lanes, out_specs=lanes)
    steps = jax.device_put(steps, NamedSharding(mesh, lanes))
    program = jax.jit(function).lower(steps).compile()
    np.testing.assert_allclose(program(steps), 3 * due)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize(
    ("critic", "values", "successors", "message"),
    [
        (lambda x: x["x"][:, :1], np.zeros((7, 4)), True, r"critic\(observations\).*size 1"),
        (lambda x: x["x"], np.zeros((4, 7)), True, "values: expected a shape that starts with"),
        (lambda x: x["x"], np.zeros((7, 4)), False, "a next_observation"),
    ],
)
def test_a_mistake_is_named(critic, values, successors, message):
    steps = rollout(0, (7, 4))[0]
    steps = steps if successors else steps.replace(next_observation=None)
    with pytest.raises(ValueError, match=message):
        ja.successor_values(critic, steps, values)
