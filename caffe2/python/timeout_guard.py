"""Ending a process that hangs. It prints its threads' stacks, gets Ctrl-C, and ten seconds later exits."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["CompleteInTimeOrDie", "EuthanizeIfNecessary"]

_GRACE = 10  # seconds


def _watch(seconds: float, done: threading.Event) -> None:
    if not done.wait(seconds):
        print(f"Not finished after {seconds:g} seconds; ending the process.", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(_GRACE)
        os._exit(1)


def _start(seconds: float) -> threading.Event:
    done = threading.Event()
    threading.Thread(target=_watch, args=(seconds, done), daemon=True).start()
    return done


@contextmanager
def CompleteInTimeOrDie(timeout_secs: float) -> Iterator[None]:
    done = _start(timeout_secs)
    try:
        yield
    finally:
        done.set()


def EuthanizeIfNecessary(timeout_secs: float = 120) -> None:
    """For the end of a script: end the process if it is still there after that long."""
    _start(timeout_secs)
