import collections
import functools
import gc
import itertools
import pathlib
import sys
import tracemalloc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents.data import ArrayDataset, dataset_iterator, get_next, has_next

FOLDER = str(pathlib.Path(get_next.__code__.co_filename).parent)


@functools.partial(jax.jit, static_argnums=(1, 2))
def scan(iterator, length, check=True):
    return jax.lax.scan(lambda it, _: get_next(it, check=check), iterator, length=length)


@jax.jit
def total(iterator, limit=2**30):
    """Sums all leaves of up to `limit` batches."""

    def body(carry):
        iterator, batch = get_next(carry[0])
        return iterator, carry[1] + sum(map(jnp.sum, jax.tree.leaves(batch))), carry[2] + 1

    start = iterator, 0, 0
    return jax.lax.while_loop(lambda c: has_next(c[0]) & (c[2] < limit), body, start)[:2]


step = jax.jit(get_next)


def fails(message, call, *args):
    # JAX's versions differ in the type that they wrap a callback's error in.
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call(*args))


def test_a_compiled_loop_sums_a_list():
    assert total(dataset_iterator([1, 2, 3, 4]))[1] == 10
    assert scan(dataset_iterator([1, 2, 3, 4]), 4)[1].sum() == 10


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_readers_sees_each_batch_once(seed):
    rng = np.random.default_rng(seed)
    iterator, position = dataset_iterator(itertools.count()), 0
    for count in rng.choice([0, 1, 2, 3, 34, 35, 700], 12).tolist():
        iterator, found = total(iterator, count)
        assert found == sum(range(position, position + count))
        iterator, batch = (step if rng.random() < 0.5 else get_next)(iterator)
        assert batch == position + count
        position += count + 1


def test_dtypes_and_values_are_kept(x64):
    big = 2**40 if x64 else 2**20
    batches = [
        {
            "wide": (np.int64(big + i), np.full(2, i + 0.1)),
            "small": [np.full((2, 1), i, np.uint8), i % 2 == 0, np.asarray(i, jnp.bfloat16)],
            "empty": np.zeros((0, 3)),
            "none": None,
        }
        for i in range(6)
    ]
    expected = jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *batches)
    chex.assert_trees_all_equal(scan(dataset_iterator(batches), 6)[1], expected, strict=True)
    eager = list(dataset_iterator(batches))
    chex.assert_trees_all_equal(eager, jax.tree.map(jnp.asarray, batches), strict=True)


def test_gradients_through_a_scan_and_a_plain_call():
    def loss(weight, iterator):
        def body(iterator, _):
            iterator, batch = get_next(iterator)
            return iterator, weight * batch

        iterator, first = body(iterator, None)
        iterator, rest = jax.lax.scan(body, iterator, length=3)
        return first + rest.sum(), iterator

    gradient = jax.grad(loss, has_aux=True)
    first, iterator = gradient(1.0, dataset_iterator(map(float, range(1, 10))))
    second, iterator = jax.jit(gradient)(1.0, iterator)
    assert [first, second, list(iterator)] == [10, 26, [9]]


def test_a_source_may_reuse_its_array_or_compute_with_jax():
    def refilled(array):
        for i in range(40):
            array[:] = i
            yield array

    assert scan(dataset_iterator(refilled(np.zeros(1))), 40)[1].ravel().tolist() == [*range(40)]
    assert total(dataset_iterator(jnp.arange(3) * i for i in range(5)))[1] == 30


def test_large_batches():
    assert total(dataset_iterator(np.full(100_000, i) for i in range(5)))[1] == 1_000_000


def test_a_source_is_read_one_batch_ahead_and_resumes_from_the_position():
    source = itertools.count()
    iterator = dataset_iterator(source)
    for read in (get_next, step, lambda it: total(it, 100), get_next):
        iterator, _ = read(iterator)
    assert iterator.position == 103 and next(source) == 104
    resumed = dataset_iterator(itertools.count(int(iterator.position)))
    assert get_next(resumed)[1] == get_next(iterator)[1] == 103


def test_the_end_is_never_silent():
    iterator, _ = scan(dataset_iterator([1, 2, 3, 4]), 4)
    assert not has_next(iterator)
    with pytest.raises(StopIteration):
        get_next(iterator)
    fails("the end of the data after 4", step, iterator)
    fails("the end of the data after 3", scan, dataset_iterator([1, 2, 3]), 4)
    assert get_next(iterator, check=False)[1] == 0
    assert scan(dataset_iterator([1, 2, 3]), 5, False)[1].tolist() == [1, 2, 3, 0, 0]


def test_an_empty_source():
    iterator = dataset_iterator([])
    assert list(iterator) == [] and not jax.jit(has_next)(iterator)
    with pytest.raises(StopIteration):
        get_next(iterator)
    with pytest.raises(ValueError, match="empty source"):
        step(iterator)


def broken():
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (broken, OSError, "the disk is gone"),
        (lambda: {"x": np.arange(2)}, ValueError, r"batch 9\['x'\].*shape \(\).*shape \(2,\)"),
        (lambda: {"x": 1.5}, ValueError, r"batch 9\['x'\]: expected int32.*found float32"),
        (lambda: {"y": 1}, ValueError, "batch 9: expected.*'x'.*found.*'y'"),
        (lambda: {"x": 2**40}, ValueError, r"batch 9\['x'\]: expected values that fit int32"),
    ],
)
def test_an_error_surfaces_at_its_own_batch(bad, error, message):
    iterator = dataset_iterator(bad() if i == 9 else {"x": i} for i in range(20))
    iterator, found = total(iterator, 9)
    assert found == 36 and has_next(iterator)
    with pytest.raises(error, match=message):
        get_next(iterator)
    fails(message, total, iterator)


def test_an_interrupt_is_not_taken_for_the_end():
    def source():
        yield from (1, 2)
        raise KeyboardInterrupt

    iterator, _ = get_next(dataset_iterator(source()))
    with pytest.raises(KeyboardInterrupt):
        get_next(iterator)
    iterator, batch = get_next(iterator)
    assert batch == 2
    with pytest.raises(RuntimeError, match="interrupted"):
        get_next(iterator)


def interrupted(point, call):
    """Interrupts `call` at its `point`th call, line or return, and says if it got that far."""
    events, before = itertools.count(), sys.gettrace()

    def trace(frame, event, arg):
        code = frame.f_code
        if not code.co_filename.startswith((FOLDER, __file__)) or code.co_name == "__del__":
            return None
        if code.co_name not in ("advance", "loop") and next(events) == point:
            raise KeyboardInterrupt
        return trace

    gc.disable()  # Collecting an earlier point's generator would swallow the interrupt.
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        gc.enable()
    return False


def outcomes(make_reader, due):
    """Reads on after an interrupt at each point in turn, and counts what came of it."""
    counts = collections.Counter()
    make_reader([])()  # Compiles.
    for point in itertools.count():
        seen = []
        read = make_reader(seen)
        if not interrupted(point, read):
            assert seen == due
            return counts
        try:
            read()
        except (RuntimeError, ValueError) as error:
            assert "interrupt" in str(error) and seen == due[: len(seen)], point
            counts["reported"] += 1
        else:
            assert seen == due, point
            counts["whole"] += 1


def by_get_next(iterator, seen):
    def advance():
        nonlocal iterator
        while has_next(iterator):
            iterator, batch = get_next(iterator)
            seen.append(batch.item())

    return advance


def by_new_loop(batches, seen):
    def loop():
        for batch in batches:
            seen.append(batch.item())

    return loop


def by_same_loop(iterator, seen):
    return by_new_loop(iter(iterator), seen)


@pytest.mark.parametrize("reader", [by_get_next, by_new_loop, by_same_loop])
@pytest.mark.parametrize("source", [list, lambda items: (item for item in items)])
@pytest.mark.slow
def test_an_interrupt_at_any_point_loses_nothing_or_is_reported(source, reader):
    counts = outcomes(lambda seen: reader(dataset_iterator(source([0, 1, 2])), seen), [0, 1, 2])
    assert counts["reported"] and counts.total() > 200


def test_an_interrupt_after_a_compiled_loop():
    counts = outcomes(lambda seen: by_get_next(scan(dataset_iterator(range(5)), 4)[0], seen), [4])
    assert counts["whole"] and counts["reported"]


def test_an_interrupt_over_arrays():
    iterator = dataset_iterator(ArrayDataset(np.arange(3), 1))
    assert set(outcomes(lambda seen: by_get_next(iterator, seen), [0, 1, 2])) == {"whole"}
    assert outcomes(lambda seen: by_same_loop(iterator, seen), [0, 1, 2])["reported"]


@pytest.mark.parametrize("first", [get_next, step, total])
@pytest.mark.parametrize("second", [get_next, step])
def test_an_old_position_is_an_error(first, second):
    iterator, _ = total(dataset_iterator(range(100)), 10)
    jax.block_until_ready(first(iterator))
    fails("single-use", second, iterator)


@pytest.mark.parametrize("warm_up", [0, 10])
@pytest.mark.parametrize(
    "misuse",
    [
        lambda it: (get_next(it)[1], get_next(it)[1]),
        lambda it: jax.lax.scan(lambda c, _: (c, get_next(it)[1]), 0, length=3)[1],
        lambda it: jax.lax.scan(lambda it, _: (it, get_next(it)[1]), it, length=3)[1],
        lambda it: (scan(it, 3)[1], scan(it, 2)[1]),
    ],
    ids=["read twice", "closed over", "not passed on", "two inner loops"],
)
def test_an_old_position_is_an_error_within_one_program(misuse, warm_up):
    run = jax.jit(lambda iterator, warm_up: misuse(total(iterator, warm_up)[0]))
    fails("single-use", run, dataset_iterator(range(100)), warm_up)


def test_a_closed_over_iterator_is_not_frozen_into_the_program():
    iterator = dataset_iterator([1, 2])
    read = jax.jit(lambda: get_next(iterator)[1])
    assert read() == 1
    fails("single-use", read)


def test_reading_in_one_branch():
    def body(iterator, wanted):
        return jax.lax.cond(wanted, lambda: get_next(iterator), lambda: (iterator, -1))

    iterator, batches = jax.lax.scan(body, dataset_iterator(range(9)), np.arange(8) % 2 == 0)
    assert batches.tolist() == [0, -1, 1, -1, 2, -1, 3, -1] and get_next(iterator)[1] == 4


def test_mapping_and_opening_under_jit_are_refused():
    pair = jax.tree.map(lambda *x: np.stack(x), dataset_iterator([1]), dataset_iterator([2]))
    for read in (get_next, jax.vmap(get_next), jax.vmap(step)):
        with pytest.raises(ValueError, match="cannot be mapped"):
            read(pair)
    with pytest.raises(TypeError, match=r"host only.*pass the iterator in"):
        jax.jit(lambda: dataset_iterator([1]))()


def test_sources_share_a_program_and_die_with_their_iterators():
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda a, b: (scan(a, 3), scan(b, 3)), 1))
    for start in (0, 10):
        source = (i for i in itertools.count(start))
        reference = weakref.ref(source)
        (iterator, first), (_, second) = run(dataset_iterator(source), dataset_iterator([7] * 3))
        del source
        gc.collect()
        assert (first.tolist(), second.tolist()) == ([start, start + 1, start + 2], [7] * 3)
        assert get_next(iterator)[1] == start + 3
        del iterator
        assert reference() is None


def test_a_running_program_outlives_its_iterator():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: x @ x, x)[0, 0])
    run = jax.jit(lambda iterator, x: total(iterator, 4 * x)[1])
    identity = jnp.eye(256)
    for _ in range(2):
        assert run(dataset_iterator([1, 2, 3, 4]), slow(identity)) == 10


def test_batches_are_not_hoarded():
    iterator, _ = total(dataset_iterator(np.ones(64, np.int32) for _ in itertools.count()), 600)
    tracemalloc.start()
    try:
        assert total(iterator, 20_000)[1] == 64 * 20_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000 * 64 * 4 / 3


def test_grain():
    grain = pytest.importorskip("grain")
    dataset = grain.MapDataset.range(40).shuffle(seed=0).map(lambda i: {"i": i}).batch(4)
    expected = np.stack([batch["i"] for batch in dataset])
    for source in (dataset, dataset.to_iter_dataset()):
        np.testing.assert_array_equal(scan(dataset_iterator(source), 10)[1]["i"], expected)


def test_pytorch():
    torch = pytest.importorskip("torch")
    x, y = torch.arange(42.0).reshape(21, 2), torch.arange(21)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=4)
    iterator, (xs, ys) = scan(dataset_iterator(loader), 5)
    np.testing.assert_array_equal(xs.reshape(20, 2), x[:20].numpy())
    np.testing.assert_array_equal(ys.ravel(), y[:20].numpy())
    with pytest.raises(ValueError, match=r"batch 5\[0\].*\(1, 2\).*drop a short last one"):
        get_next(iterator)
