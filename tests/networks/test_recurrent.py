import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxagents as ja
from tests.oracles import import_nnx, random_steps, runs_of

KEY = jax.random.key(0)


def total(carry, x):
    return carry + x, carry + x


def test_known_values(x64):
    _, sums = ja.unroll(total, 0, [1.0, 2, 3, 4], is_first=[1, 0, 1, 0], initial_carry=0)
    assert sums.tolist() == [1, 3, 3, 7]
    carry, sums = ja.unroll(
        total, 0, [1, 9, 2], valid=[1, 0, 1], is_first=[0, 1, 0], initial_carry=5
    )
    assert (carry, sums.tolist()) == (7, [1, 0, 7])
    carry, sums = ja.unroll(total, 0, [1, 9, 2], valid=[1, 0, 1])
    assert (carry, sums.tolist()) == (3, [1, 0, 3])
    carry, _, successors = ja.unroll_successors(total, 0, [1, 2], [2, 5])
    assert (carry, successors.tolist()) == (3, [3, 8])
    assert ja.unroll(total, 7, np.zeros(0), valid=np.zeros(0, bool))[0] == 7


def linen_gru():
    module = nn.GRUCell(4)
    params = module.init(KEY, jnp.zeros(4), jnp.zeros(3))
    return lambda params: module.bind(params), (params, jnp.full(4, 0.1))


def nnx_lstm():
    nnx = import_nnx()
    return lambda module: module, (
        nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0)),
        (jnp.ones(4), jnp.zeros(4)),
    )


def with_gradients(function, *arguments):
    outputs, pull = jax.vjp(function, *arguments)
    return jax.tree.leaves((outputs, pull(jax.random.normal(KEY, outputs.shape))))


@pytest.fixture(scope="module", params=[linen_gru, nnx_lstm])
def each_episode_alone(request):
    """Steps and a cell, with the outputs and gradients of a plain loop over each episode."""
    steps, (bind, learned) = random_steps(0, (9, 3), hole=0.15, first=0.1), request.param()
    apply = jax.jit(lambda params, carry, x: bind(params)(carry, x))

    def alone(params, initial, x):
        outputs = jnp.zeros((9, 3, 4))
        for run in runs_of(jax.device_get(steps)):
            carry = initial
            for row in run:
                carry, y = apply(params, carry, x[row])
                outputs = outputs.at[row].set(y)
        return outputs

    return steps, bind, learned, with_gradients(alone, *learned, steps.observation)


@pytest.mark.parametrize("route", ["lanes", "packed", "packed in lanes"])
def test_outputs_and_gradients_equal_each_episode_alone(each_episode_alone, route):
    steps, bind, learned, expected = each_episode_alone

    def together(params, initial, x):
        cell, changed = bind(params), steps.replace(observation=x)
        if route != "lanes":
            history = ja.pack_history(changed, 1)
            layout = {} if route == "packed" else {"length": 10, "num_lanes": 3}
            return history.unpack(ja.unroll_packed(cell, initial, history, **layout))
        lanes = ja.to_lanes(changed, length=10, num_lanes=3)
        carry = jax.tree.map(lambda c: jnp.full((3, *c.shape), 9.0), initial)
        inputs = jnp.where(lanes.valid[..., None], lanes.observation, jnp.nan)
        flags = {"is_first": lanes.starts, "valid": lanes.valid}
        return lanes.unpack(ja.unroll(cell, carry, inputs, initial_carry=initial, **flags)[1])

    found = with_gradients(jax.jit(together), *learned, steps.observation)
    chex.assert_tree_all_finite(found)
    chex.assert_trees_all_close(found, expected, atol=1e-5)


def test_a_linen_cell_initialises_inside_a_module():
    class Memory(nn.Module):
        @nn.compact
        def __call__(self, x):
            return ja.unroll(nn.GRUCell(4), jnp.zeros((2, 4)), x)[1]

    x = jax.random.normal(KEY, (5, 2, 3))
    with jax.checking_leaks():
        params = Memory().init(KEY, x)
    theirs = nn.RNN(nn.GRUCell(4), time_major=True).apply(
        {"params": {"cell": params["params"]["GRUCell_0"]}}, x
    )
    chex.assert_trees_all_close(jax.jit(Memory().apply)(params, x), theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_first": np.ones((3, 2), bool)}, "initial_carry"),
        ({"valid": np.ones((2, 3), bool)}, r"inputs.*\(2, 3\)"),
        ({"is_first": np.ones((3, 2), bool), "initial_carry": np.zeros(5)}, "initial_carry"),
        (
            {"is_first": np.ones((3, 2), bool), "initial_carry": 0, "valid": np.ones(3, bool)},
            "valid",
        ),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ja.unroll(total, np.zeros(2), np.zeros((3, 2)), **options)


def test_a_scalar_in_the_carry_is_told_to_get_lanes():
    def cell(carry, x):
        return (carry[0] + x, carry[1] + 1), x

    x, first = jnp.ones((4, 3)), {"is_first": np.zeros((4, 3), bool), "initial_carry": (0.0, 0)}
    with pytest.raises(ValueError, match=r"carry\[1\].*jnp\.full\(\(3,\), x\)"):
        ja.unroll(cell, (jnp.zeros(3), 0), x, **first)
    assert ja.unroll(cell, (jnp.zeros(3), jnp.full((3,), 0)), x, **first)[0][1].tolist() == [4] * 3


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dropout(0.5, deterministic=False)(x)


def test_linen_dropout_is_refused_unless_its_keys_are_inputs():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return ja.unroll(Dropping(), carry, x)

    carry, x, rngs = jnp.zeros(2), jnp.ones((4, 2, 64)), {"dropout": KEY}
    bound = Dropping().bind({}, rngs=rngs)
    for use in (
        lambda: ja.unroll(bound, carry, x),
        lambda: ja.unroll_successors(lambda c, x: bound(c, x), carry, x, x),
        lambda: Outer().apply({}, carry, x, rngs=rngs),
    ):
        with pytest.raises(TypeError, match=r"make_rng.*keys in the inputs"):
            use()

    def cell(carry, row):
        x, keys = row
        return Dropping().apply({}, carry, x, rngs={"dropout": keys.ravel()[0]})

    valid = np.array([[False, True]] * 4)
    masks = ja.unroll(cell, carry, (x, jax.random.split(KEY, (4, 2))), valid=valid)[1][:, 1]
    assert len(np.unique(masks, axis=0)) == 4
