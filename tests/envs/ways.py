"""The three ways in which a host collector's `collect` runs."""

from unittest import mock

import jax

WAYS = ["eager", "in place", "by copy"]


def error(way):
    """Compiled code wraps a `ValueError` in JAX's own."""
    return ValueError if way == "eager" else jax.errors.JaxRuntimeError


def compiled(way, function, **options):
    """`function`, as a lone CPU runs it in place, or as an accelerator does by copy."""
    if way == "eager":
        return function
    program = jax.jit(function, **options)

    def call(*arguments):
        # The tests have four CPU devices, of which this program uses one.
        with mock.patch("jax.local_device_count", return_value=1 if way == "in place" else 4):
            return jax.block_until_ready(program(*arguments))

    return call


def collect(way, collector, state, policy, policy_state, rows):
    call = compiled(way, lambda state, own: collector.collect(state, policy, own, rows))
    return call(state, policy_state)
