"""Keeping a write whole, whenever Ctrl-C or another signal comes."""

import _thread
import threading
from collections.abc import Callable


def uninterrupted(write: Callable[[], None], owner: str) -> None:
    """Does all of `write` or none, whatever Ctrl-C or a signal's handler raises meanwhile.

    Python runs those handlers in the main thread alone, so the write goes to another. A lock that
    `write` takes is thus never held by the code that a handler interrupts, and the handler may wait
    for it. `owner` is named in a note on the interrupt.
    """
    if threading.current_thread() is not threading.main_thread():
        return write()
    # Bare locks and threads, since an interrupt can break the Python code of the fancier ones.
    running, ended = threading.Lock(), threading.Lock()
    outcome: list[BaseException | None] = []
    wanted = True

    def run() -> None:
        with running:
            try:
                if wanted:
                    write()
                    outcome.append(None)
            except BaseException as error:
                outcome.append(error)
        ended.release()

    ended.acquire()
    try:
        _thread.start_new_thread(run, ())
        ended.acquire()
    except BaseException as interrupt:
        wanted = False
        with running:
            if outcome == [None]:
                interrupt.add_note(f"{owner} finished its write first, so it is whole.")
        raise
    if error := outcome.pop():
        raise error
