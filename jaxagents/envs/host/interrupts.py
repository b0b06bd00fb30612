"""Lets Ctrl-C stop a compiled program that steps a host environment.

Python acts on a signal only in the main thread, which may be waiting for that very program. But it
also writes each signal to a "wakeup" socket, which any thread can read. No handler is changed.
"""

import atexit
import contextlib
import math
import signal
import socket
import threading
import time

import jax

from jaxagents._core.unstable import wait_for_programs

_GRACE = 0.5  # Seconds in which a short program may still finish, and so keep its results.
_PERIOD = 0.05  # Seconds between two reads of the socket.


class _Watch:
    def __init__(self) -> None:
        self._sockets: tuple[socket.socket, ...] = ()
        self._next_read, self._deadline = 0.0, math.inf

    def start(self) -> None:
        """Asks for the signals, unless an event loop already has."""
        if threading.current_thread() is not threading.main_thread():
            return
        if not self._sockets:
            self._sockets = socket.socketpair()
            for end in self._sockets:
                end.setblocking(False)
        ours = self._sockets[1].fileno()
        if (theirs := signal.set_wakeup_fd(ours, warn_on_full_buffer=False)) not in (-1, ours):
            signal.set_wakeup_fd(theirs)

    def check(self) -> None:
        """Raises `KeyboardInterrupt` soon after a Ctrl-C that Python would raise it for."""
        if (now := time.monotonic()) < self._next_read:
            return
        self._next_read = now + _PERIOD
        self._note_signals()
        if now > self._deadline:
            raise KeyboardInterrupt

    def wait_for(self, result: jax.Array) -> None:
        """Waits for a program. After a Ctrl-C it waits for the program to stop, and raises once."""
        try:
            if not result.is_deleted():
                result.block_until_ready()
        except BaseException:
            self._deadline = -math.inf
            wait_for_programs()
            self._deadline = math.inf
            raise

    def forget(self) -> None:
        """Lets any Ctrl-C so far stop the running programs, but not one that starts now."""
        self._note_signals()
        if self._deadline < math.inf:
            wait_for_programs()
            self._deadline = math.inf

    def stop_at_exit(self) -> None:
        """JAX waits only for the main thread's programs. Another's would abort the process."""
        if self._next_read:
            wait_for_programs()
            self._deadline = -math.inf
            while time.monotonic() < self._next_read + 2 * _PERIOD:
                time.sleep(_PERIOD)

    def _note_signals(self) -> None:
        while signals := self._read():
            is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if signal.SIGINT in signals and is_default:
                self._deadline = min(self._deadline, time.monotonic() + _GRACE)

    def _read(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return self._sockets[0].recv(4096) if self._sockets else b""
        return b""


CTRL_C = _Watch()
atexit.register(CTRL_C.stop_at_exit)
