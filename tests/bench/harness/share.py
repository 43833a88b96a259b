"""Holds a function to the share of a core that Lambda would give it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .function import Function

MEGABYTES_PER_CORE = 1769
# What a function may save up by waiting: its share of this time.
PERIOD_MS = 20


@contextmanager
def throttled(function: Function, megabytes: int) -> Iterator[None]:
    """Stops the process whenever it has used more than its share, until it has made up for that."""
    share, done = megabytes / MEGABYTES_PER_CORE, threading.Event()

    def govern() -> None:
        credit, used, at = 0.0, function.cpu_ms(), time.perf_counter()
        while not done.wait(0.001):
            before, then, used, at = used, at, function.cpu_ms(), time.perf_counter()
            credit = min(credit + (at - then) * 1000 * share - (used - before), PERIOD_MS * share)
            os.kill(function.pid, signal.SIGSTOP if credit < 0 else signal.SIGCONT)
        os.kill(function.pid, signal.SIGCONT)

    governor = threading.Thread(target=govern)
    governor.start()
    try:
        yield
    finally:
        done.set()
        governor.join()
