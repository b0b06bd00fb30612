"""An eager call runs as one program, and nothing else about it changes."""

import contextvars
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from benchmarks import surface
from tests.oracles import random_steps

X, VALID = np.arange(12, dtype=np.float32).reshape(4, 3), np.array([True, False, True, True])
busy = jax.jit(lambda x: x @ x @ x)


def compilations(caplog, call):
    caplog.clear()
    with jax.log_compiles():
        call()
    return caplog.text.count("Compiling jit(")


def test_the_benchmark_times_every_public_function():
    assert surface.missing() == set()


def test_a_call_is_one_program_and_a_new_float_compiles_nothing(caplog):
    steps, scaler = random_steps(0, (7, 3)).with_successors(), ja.ReturnScaler.init(3)
    moments = ja.RunningMoments.init(X[0])
    for call in (
        lambda x: scaler.update(steps, x, clip=x),
        lambda x: moments.normalize(X, epsilon=x, clip=x),
        lambda x: ja.standardize(X, VALID, epsilon=x),
        lambda x: ja.n_step_transition(steps, x),
    ):
        jax.clear_caches()
        assert compilations(caplog, lambda: call(0.5)) == 1  # noqa: B023
        assert compilations(caplog, lambda: call(0.25)) == 0  # noqa: B023


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_wrong_values_are_still_refused(convert):
    steps, moments = random_steps(0, (7, 3)), ja.RunningMoments.init(X[0])
    with pytest.raises(ValueError, match="valid"):
        ja.masked_mean(convert(X), convert([1, 2, 0, 1]))
    with pytest.raises(ValueError, match="discount"):
        ja.ReturnScaler.init(3).update(steps, convert(1.5))
    with pytest.raises(ValueError, match="clip"):
        moments.normalize(convert(X), clip=convert(-1.0))
    with pytest.raises(ValueError, match="32"):
        ja.minibatches(jax.random.key(0), np.array([2**40, 1]), 2)


def test_a_python_number_is_read_as_an_array_would_be():
    with jax.enable_x64(True):
        assert ja.RunningMoments.init(np.zeros(())).update(1e8 + 0.1).mean == 1e8 + 0.1
    for number in (1e39, 2**31):
        with pytest.raises(ValueError, match="32"):
            ja.RunningMoments.init(0.0).update(number)


def test_what_jit_cannot_take_still_works():
    tree, key = ({"x": X}, X.T), jax.random.key(0)
    found = ja.minibatches(key, tree, 2, axis=({"x": 0}, 1))
    chex.assert_trees_all_equal(found, ja.minibatches(key, tree, 2, axis=(0, 1)))


def test_a_mistake_is_told_as_it_was_made():
    with pytest.raises(TypeError, match="found 7"):
        ja.minibatches(7, X, 2)
    with pytest.raises(TypeError, match="found ndarray"):
        ja.EpisodeTracker.init(3).update(X)
    with pytest.raises(TypeError, match="2 positional arguments"):  # As it would be under jit.
        ja.standardize(X, VALID, 1e-3)


def test_numpy_steps_stay_numpy():
    steps = ja.Steps.from_flat(X, None, reward=X[:, 0], terminated=~VALID, host=True)
    for result in (steps[1:3], steps.with_successors()):
        assert {type(x) for x in jax.tree.leaves(result)} == {np.ndarray}


def shareable(x):
    """A copy on a boundary of 64 bytes, which JAX would use in place."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    room = np.empty(x.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


@pytest.mark.slow
@pytest.mark.lenient
@pytest.mark.parametrize("name", [x for x in surface.CALLS if not x.startswith("ReplayBuffer")])
def test_refilling_a_numpy_argument_changes_no_result(name):
    call = surface.CALLS[name]
    given = [getattr(surface.inputs(24, 6), x) for x in inspect.signature(call).parameters]
    first, second = (jax.tree.map(shareable, given) for _ in range(2))
    expected = jax.block_until_ready(call(*first))
    busy(jnp.ones((400, 400)))  # The call's program has to wait its turn.
    result = call(*second)
    for x in jax.tree.leaves(second):
        if isinstance(x, np.ndarray):
            x[...] = 1
    for x, due in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        if isinstance(x, jax.Array):
            chex.assert_trees_all_equal(x, due)


def test_an_eager_unroll_never_acts_on_an_old_value():
    gain = contextvars.ContextVar("gain")  # No name in the cell leads to its number.

    def cell(carry, x):
        return (carry + gain.get() * x,) * 2

    for value in (1.0, 1.0, 2.0):
        gain.set(value)
        assert ja.unroll(cell, jnp.zeros(3), X)[0].sum() == value * X.sum()
