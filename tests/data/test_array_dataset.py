import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxagents.data import ArrayDataset, dataset_iterator, get_next, has_next

KEY = jax.random.key(0)


@functools.partial(jax.jit, static_argnames=("length", "check"))
def scan(iterator, length, check=True):
    return jax.lax.scan(lambda it, _: get_next(it, check=check), iterator, length=length)


def test_refilling_the_array_changes_no_batch():
    memory = np.ones(2**16 + 16, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: 2**16]  # JAX would not copy this.
    dataset = ArrayDataset(aligned, 2**15)
    aligned[:] = 0
    assert [batch.min() for batch in dataset] == [1, 1]


def test_no_tail_is_lost(x64):
    dataset = ArrayDataset(np.arange(1, 8), 3, drop_remainder=False)
    iterator, (batches, valid) = scan(dataset_iterator(dataset), 3)
    assert batches.tolist() == [[1, 2, 3], [4, 5, 6], [7, 0, 0]]
    assert valid.tolist() == [[True] * 3, [True] * 3, [True, False, False]]
    assert not has_next(iterator)


@pytest.mark.parametrize(("size", "batch_size"), [(0, 2), (1, 3), (6, 3), (7, 2)])
def test_batches_are_numpy_slices(size, batch_size):
    x = np.random.default_rng(size).normal(size=(size, 2)).astype(np.float16)
    tree = {"x": x, "flag": x[:, 0] > 0, "nothing": np.zeros((size, 0), np.int8)}
    expected = [
        {name: leaf[start : start + batch_size] for name, leaf in tree.items()}
        for start in range(0, size - batch_size + 1, batch_size)
    ]
    iterator = dataset_iterator(ArrayDataset(tree, batch_size))
    for _ in range(2):
        chex.assert_trees_all_equal(list(iterator), expected, strict=True)


@pytest.mark.parametrize("key", [jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")])
def test_each_epoch_is_a_fresh_permutation_compiled_or_not(key):
    dataset = ArrayDataset(np.arange(1, 12), 4, shuffle_key=key, repeat=True, drop_remainder=False)
    iterator, (batches, valid) = scan(dataset_iterator(dataset), 9)
    epochs = np.asarray(batches)[np.asarray(valid)].reshape(3, 11)
    assert (np.sort(epochs) == np.arange(1, 12)).all()
    assert len(np.unique(epochs, axis=0)) == 3 and has_next(iterator)
    eager = [batch for _, (batch, _) in zip(range(9), dataset, strict=False)]
    np.testing.assert_array_equal(eager, batches)


def test_the_dropped_rows_change_with_the_epoch():
    dataset = ArrayDataset(np.arange(5), 2, shuffle_key=KEY, repeat=True)
    epochs = scan(dataset_iterator(dataset), 60)[1].reshape(30, 4).tolist()
    assert {({*range(5)} - {*epoch}).pop() for epoch in epochs} == {*range(5)}
    assert all(len(set(epoch)) == 4 for epoch in epochs)


def test_the_end_is_never_silent():
    iterator, _ = scan(dataset_iterator(ArrayDataset(np.arange(1, 6), 2)), 2)
    with pytest.raises(StopIteration):
        get_next(iterator)
    for compiled in (lambda: jax.jit(get_next)(iterator), jax.jit(lambda: get_next(iterator))):
        with pytest.raises(Exception, match="the end of the data after 2"):
            jax.block_until_ready(compiled())
    assert get_next(iterator, check=False)[1].tolist() == [0, 0]
    iterator, batches = scan(iterator, 2, check=False)
    assert not batches.any() and not has_next(iterator)


@pytest.mark.parametrize(
    ("repeat", "check", "callback"),
    [(False, True, True), (False, False, False), (True, True, False)],
)
def test_only_the_check_needs_a_callback(repeat, check, callback):
    iterator = dataset_iterator(ArrayDataset(np.arange(4), 2, shuffle_key=KEY, repeat=repeat))
    text = jax.jit(lambda it: get_next(it, check=check)).lower(iterator).as_text()
    assert ("python_cpu_callback" in text) == callback


def test_one_trace_across_epochs_and_data(x64):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda it: get_next(it), 1))
    for offset in (0, 10):
        iterator = dataset_iterator(
            ArrayDataset(np.arange(4.0) + offset, 2, shuffle_key=KEY, repeat=True)
        )
        for _ in range(3):
            iterator, batch = step(get_next(iterator)[0])
            assert offset <= batch.min() < offset + 4


def test_built_under_jit_and_mapped():
    def build(key):
        return dataset_iterator(ArrayDataset(jnp.arange(6), 3, shuffle_key=key, repeat=True))

    keys = jax.random.split(KEY, 3)
    iterators = jax.jit(jax.vmap(build))(keys)
    alone = jnp.stack([scan(build(key), 5)[1] for key in keys])
    assert (alone[0] != alone[1]).any()
    chex.assert_trees_all_equal(jax.vmap(lambda it: scan(it, 5)[1])(iterators), alone)
    with pytest.raises(ValueError, match=r"jax\.vmap\(get_next\)"):
        get_next(iterators)


def test_while_loop_over_a_dataset_passed_in():
    @jax.jit
    def total(dataset):
        def body(carry):
            iterator, batch = get_next(carry[0])
            return iterator, carry[1] + batch.sum()

        return jax.lax.while_loop(lambda c: has_next(c[0]), body, (dataset_iterator(dataset), 0))[1]

    assert total(ArrayDataset(np.arange(1, 5), 2)) == 10


def test_gradients_reach_each_row_once_an_epoch():
    def loss(x):
        dataset = ArrayDataset(x, 2, shuffle_key=KEY, repeat=True, drop_remainder=False)
        return (scan(dataset_iterator(dataset), 6)[1][0] ** 2).sum()

    x = jnp.arange(5.0)
    chex.assert_trees_all_close(jax.grad(loss)(x), 4 * x)


def test_orbax_resumes_in_mid_epoch(tmp_path):
    def build(key):
        tree = {"x": np.arange(7), "empty": np.zeros((7, 0)), "keys": jax.random.split(KEY, 7)}
        dataset = ArrayDataset(tree, 2, shuffle_key=key, repeat=True, drop_remainder=False)
        return dataset_iterator(dataset)

    iterator, _ = scan(build(KEY), 5)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "iterator", iterator)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "iterator", build(jax.random.key(1)))
    chex.assert_trees_all_equal(scan(restored, 9)[1], scan(iterator, 9)[1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ArrayDataset([np.zeros(2), np.zeros(3)], 1), ValueError, r"tree\[1\].*2 rows"),
        (lambda: ArrayDataset({}, 1), ValueError, "at least one array"),
        (lambda: ArrayDataset(np.zeros(2), 0), ValueError, "batch_size"),
        (lambda: ArrayDataset(np.zeros(2), 3, repeat=True), ValueError, "a batch of 3, found 2"),
        (lambda: ArrayDataset(np.zeros(2), 1, shuffle_key=0), TypeError, "shuffle_key"),
        (lambda: ArrayDataset({"id": np.array([2**40])}, 1), ValueError, r"\['id'\].*fit int32"),
        (lambda: dataset_iterator({"x": np.zeros(2)}), TypeError, r"ArrayDataset\(tree"),
        (lambda: get_next(iter([1])), TypeError, "Start with dataset_iterator"),
        (jax.jit(lambda: list(ArrayDataset(np.zeros(2), 1))), TypeError, "host only.*scan"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
