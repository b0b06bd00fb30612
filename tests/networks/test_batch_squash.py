import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents.networks.utils import BatchSquash, flatten_batch, unflatten_batch


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_in_row_major_order_and_come_back(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 4, seed % 4).tolist())
    tree = {
        "x": rng.normal(size=(*shape, 2)).astype(np.float16),
        "flags": (np.asarray(rng.random(shape) < 0.5), None),
    }
    flat, batch_shape = BatchSquash(len(shape)).flatten(tree)
    expected = jax.tree.map(lambda x: np.stack([x[i] for i in np.ndindex(shape)]), tree)
    assert batch_shape == shape
    chex.assert_trees_all_equal(flat, expected, strict=True)
    back = BatchSquash(len(shape)).unflatten(flat, batch_shape)
    chex.assert_trees_all_equal(back, tree, strict=True)


@pytest.mark.parametrize(
    ("shape", "batch_dims", "expected"),
    [
        ((2, 3, 0), 2, (6, 0)),
        ((3, 0, 4), 2, (0, 4)),
        ((0, 3, 0), 2, (0, 0)),
        ((0, 3), 0, (1, 0, 3)),
    ],
)
def test_empty_axes(shape, batch_dims, expected):
    flat, batch_shape = flatten_batch(jnp.zeros(shape), batch_dims)
    assert flat.shape == expected
    assert unflatten_batch(flat, batch_shape).shape == shape


def test_the_shape_stays_static_across_transforms(x64):
    x = jnp.arange(24.0).reshape(2, 3, 4)
    flat, batch_shape = jax.jit(BatchSquash.flatten)(BatchSquash(2), x)
    assert [type(size) for size in batch_shape] == [int, int]
    chex.assert_trees_all_equal(jax.jit(unflatten_batch)(flat, batch_shape), x, strict=True)
    assert jax.tree.leaves(pickle.loads(pickle.dumps(batch_shape))) == []
    flat, batch_shape = jax.vmap(BatchSquash(2).flatten)(x)
    assert (flat.shape, batch_shape) == ((2, 12), (3, 4))
    gradient = jax.grad(lambda x: (unflatten_batch(*flatten_batch(x, 2)) ** 2).sum())(x)
    chex.assert_trees_all_close(gradient, 2 * x)


def test_one_squash_serves_interleaved_batches():
    squash = BatchSquash(2)
    first, first_shape = squash.flatten(jnp.zeros((2, 3)))
    second, second_shape = squash.flatten(jnp.zeros((3, 2)))
    assert squash.unflatten(first, first_shape).shape == (2, 3)
    assert squash.unflatten(second, second_shape).shape == (3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BatchSquash(-1), ValueError, "batch_dims: expected at least 0"),
        (lambda: BatchSquash(1.5), TypeError, "batch_dims: expected an int"),
        (lambda: flatten_batch({}, 1), ValueError, "at least one array"),
        (lambda: flatten_batch({"a": np.zeros(2)}, 2), ValueError, r"tree\['a'\].*2 axes"),
        (
            lambda: flatten_batch([np.zeros((2, 3)), np.zeros((3, 2))], 2),
            ValueError,
            r"tree\[1\].*\(2, 3\).*found \(3, 2\)",
        ),
        (lambda: flatten_batch(np.array([2**40]), 1), ValueError, "fit int32"),
        (lambda: unflatten_batch(np.zeros((5, 0)), (2, 3)), ValueError, "first axis of 6"),
        (lambda: unflatten_batch(np.zeros(6), 6), TypeError, "a tuple of ints"),
        (lambda: jax.jit(unflatten_batch)(np.zeros(6), (2, 3)), TypeError, "static"),
        (lambda: BatchSquash(2).unflatten(np.zeros(6), (6,)), ValueError, "2 sizes"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
