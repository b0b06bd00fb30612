"""The calls that JAX does not promise to keep. Each is imported on first use."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback  # Stable, in spite of its module.

_THREAD = threading.local()


def current_trace() -> Any:
    """Equal to another such value only if both were taken under the same trace."""
    return _trace_reader()()


def is_tracing() -> bool:
    """Whether this runs under `jit`, `vmap` or the like, even if no argument is a tracer."""
    return current_trace() != _no_trace()


@functools.cache
def _trace_reader() -> Callable[[], Any]:
    from jax.extend.core import get_opaque_trace_state

    return get_opaque_trace_state


@functools.cache
def _no_trace() -> Any:
    with jax.core.eval_context():
        return current_trace()


def call_host(answer: Callable[[bytes], bytes], request: jax.Array, size: int) -> jax.Array:
    """The `size` bytes of `answer(request)`, from compiled code. The call is never dropped."""
    shape = jax.ShapeDtypeStruct((size,), np.uint8)

    def by_copy(request: jax.Array) -> jax.Array:
        def callback(request: jax.Array) -> np.ndarray:
            return np.frombuffer(answer(request.tobytes()), np.uint8)

        return io_callback(callback, shape, request)

    # Some twenty times as quick, but for a program on one CPU device alone.
    def in_place(request: jax.Array) -> jax.Array:
        from jax.experimental.buffer_callback import buffer_callback

        def callback(_: Any, reply: Any, request: Any) -> None:
            _keep_thread_state()
            reply.__array__().data[:] = answer(request.__array__().tobytes())

        return buffer_callback(callback, shape, has_side_effect=True)(request)

    if jax.local_device_count() > 1:  # A trace cannot tell how many of them its program will use.
        return by_copy(request)
    return jax.lax.platform_dependent(request, cpu=in_place, default=by_copy)


def _keep_thread_state() -> None:
    """Python sets itself up anew for each callback on one of XLA's threads, in some 15 µs.

    It does not while the thread has a claim on the interpreter that was never released.
    """
    if not hasattr(_THREAD, "is_kept"):
        _THREAD.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()
