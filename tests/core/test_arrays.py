import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents._core.arrays import as_array, as_arrays
from jaxagents._core.errors import fail_if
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
