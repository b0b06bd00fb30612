from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from jaxagents._core.arrays import as_array, as_arrays
from jaxagents._core.errors import fail_if, static_int
from jaxagents._core.flags import as_flags
from jaxagents._core.optional import import_optional


@pytest.mark.parametrize("value", [2**40 + 5, np.uint64(2**32), np.array([0, -(2**31) - 1]), 1e39])
def test_a_64_bit_value_that_does_not_fit_is_named(value):
    with pytest.raises(ValueError, match=r"tree\['a'\].*fit.*x64"):
        as_arrays({"a": value}, "tree")
    with jax.enable_x64():
        np.testing.assert_array_equal(as_array(value, "a"), value)


def test_values_that_fit_are_narrowed():
    values = as_array(np.array([0.5, np.inf, np.nan]), "a")
    np.testing.assert_array_equal(values, np.float32([0.5, np.inf, np.nan]), strict=True)
    assert as_array(np.zeros(2, jnp.bfloat16), "a").dtype == jnp.bfloat16


def test_a_masked_array_is_not_read_through():
    holed = np.ma.masked_equal([1.0, 999], 999)
    for value in (holed, [holed, holed], list(holed)):
        with pytest.raises(ValueError, match=r"a: .*masked.*filled"):
            as_array(value, "a")
    assert as_array(holed.filled(0), "a").tolist() == [1, 0]
    assert as_array(np.ma.masked_equal([1, 2], 999), "a").tolist() == [1, 2]


def test_text_is_refused():
    with pytest.raises(TypeError, match="a: expected numbers"):
        as_array(["x"], "a")


def test_a_mapping_is_never_read_as_its_keys():
    by_agent = UserDict({0: 7, 1: 7})
    for name, call in [
        ("a", lambda: as_array(by_agent, "a")),
        ("a", lambda: as_array([[by_agent]], "a")),
        ("batch 0", lambda: ja.get_next(ja.dataset_iterator([by_agent]))),
        ("action", lambda: ja.Steps(None, by_agent, [0, 0], [0, 1])),
        ("reward", lambda: ja.Steps.from_flat(None, None, by_agent, lengths=[2])),
        ("episode_ids", lambda: ja.Steps.from_flat(None, None, [0, 0], episode_ids=by_agent)),
        ("minimum", lambda: ja.specs.BoundedTensorSpec((2,), int, by_agent, 9)),
    ]:
        with pytest.raises(TypeError, match=rf"{name}: .*a mapping, UserDict.*dict\(x\)"):
            call()
    assert not ja.specs.contains(ja.specs.TensorSpec((2,), int), by_agent)


def test_ragged_rows_are_named():
    with pytest.raises(ValueError, match=r"a: .*ragged"):
        as_array([[1], [1, 2]], "a")


class OnlyDLPack:
    """Offers its numbers as a tensor on a GPU does: through DLPack, and not to NumPy."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array__(self, dtype=None, copy=None):
        raise TypeError("not on the host")


def test_what_comes_through_dlpack_is_narrowed_with_care():
    found = as_array(OnlyDLPack(np.array([3, -4])), "a")
    np.testing.assert_array_equal(found, np.int32([3, -4]), strict=True)
    with pytest.raises(ValueError, match=r"a: .*fit int32"):
        as_array(OnlyDLPack(np.array([2**40])), "a")


def test_a_pytorch_tensor_is_read_or_named():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6).reshape(2, 3).bfloat16() / 7
    for view in tensor, tensor.T, tensor[:, 1:], tensor[:1].expand(2, 3), tensor[1, 1]:
        found = as_array(view, "a")
        assert found.dtype == jnp.bfloat16
        np.testing.assert_array_equal(found.astype(np.float32), view.float().numpy(), strict=True)
    steps = ja.Steps.from_flat(tensor, None, tensor[:, 0], lengths=[2])
    assert steps.observation.tolist() == tensor.tolist()
    for other in torch.ones(2, requires_grad=True), [tensor, tensor], torch.ones(2, device="meta"):
        with pytest.raises(TypeError, match=r"a: .*NumPy cannot read.*detach"):
            as_array(other, "a")


@pytest.mark.parametrize("size", [2**31, np.int64(10**10), 10**30])
def test_a_size_that_32_bits_cannot_count_is_named(size):
    key, steps = jax.random.key(0), ja.Steps(None, None, [1.0, 2.0], [0, 1])
    for name, call in {
        "num_windows": lambda: ja.sample_windows(key, steps, num_windows=size, length=1),
        "before": lambda: ja.sample_windows(key, steps, num_windows=1, length=1, before=size),
        "length": lambda: ja.to_lanes(steps, length=size),
        "capacity": lambda: ja.Steps.from_episodes([steps], capacity=size),
        "size": lambda: ja.FrameStack(size),
        "num_lanes": lambda: ja.EpisodeTracker.init(size),
    }.items():
        with pytest.raises(ValueError, match=f"{name}: expected at most 2147483647"):
            call()
    assert static_int(np.int64(2**31 - 1), "size") == 2**31 - 1


def test_a_limit_or_a_specs_dimension_may_be_of_any_size():
    ends = {"terminated": [0, 1], "truncated": None}
    returns = ja.n_step_returns([1, 2], next_values=[9, 9], n=10**10, discount=1, **ends)
    assert returns.tolist() == [3, 2]
    assert ja.specs.TensorSpec((2**40,)).shape == (2**40,)


@pytest.mark.parametrize("bad", [0.99, 2, np.nan])
def test_flags_are_zero_or_one(bad):
    assert as_flags([0.0, 1.0], "done").tolist() == [False, True]
    with pytest.raises(ValueError, match="done: expected booleans"):
        as_flags([0, bad], "done")


def test_a_compiled_check_fires_only_where_it_holds():
    @jax.jit
    @jax.vmap
    def checked(x):
        fail_if(x > 2, lambda x: f"{x} is too large", x)
        return x

    assert checked(jnp.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(Exception, match="3 is too large"):
        checked(jnp.arange(1, 4)).block_until_ready()


def test_a_missing_library_is_named():
    with pytest.raises(ImportError, match="Flying needs no_such_wings"):
        import_optional("no_such_wings.left", "Flying")
