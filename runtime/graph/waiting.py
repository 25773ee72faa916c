"""Waiting that ends on a timeout, on Ctrl-C, and when another step of the same plan has failed."""

import math
import threading
import time
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context

from recaffe.proto import RecaffeError

# Those of the plans that the thread is running a step of. Each is set when its plan fails.
# A running net adds one too, for `Net.cancel`.
_STOPS: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())

_LONGEST_SLEEP = 0.05


class Cancelled(RecaffeError):
    """The work was given up because of an error elsewhere, which is the one to report."""


def cancelled_by(event: threading.Event) -> Context:
    """A context to run work in. Unlike a variable that is reset, it leaves no gap for Ctrl-C."""
    context = copy_context()
    context.run(_STOPS.set, (*_STOPS.get(), event))
    return context


def check_cancelled() -> None:
    for failed in _STOPS.get():
        if failed.is_set():
            raise Cancelled("the run was cancelled, or another step of its plan has failed")


def wait(condition: threading.Condition, is_ready: Callable[[], object], timeout: float = 0) -> bool:
    """`condition.wait_for`. A timeout of 0 is none."""
    return _until(is_ready, timeout, lambda _, left: condition.wait(min(left, _LONGEST_SLEEP)))


def poll(is_ready: Callable[[], object], timeout: float = 0, longest_sleep: float = _LONGEST_SLEEP) -> bool:
    """The same for what sends no notice. It sleeps a tenth of the time that it has waited."""
    return _until(is_ready, timeout, lambda waited, _: time.sleep(min(waited / 10, longest_sleep)))


def _until(is_ready: Callable[[], object], timeout: float, sleep: Callable[[float, float], object]) -> bool:
    began = time.monotonic()
    while not is_ready():
        check_cancelled()
        waited = time.monotonic() - began
        if 0 < timeout <= waited:
            return False
        sleep(waited, timeout - waited if timeout > 0 else math.inf)
    return True
