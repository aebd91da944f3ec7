"""Stopping in good order when a scheduler, `kill` or a closed terminal asks for it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP interrupt the block as Ctrl-C does, and then exit with 128 + signal.

    A signal that the program handles or ignores itself, as under `nohup`, is left alone.
    """
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` and shells send two, and the clean-up has to finish.
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # No other may set a handler.
    numbers = [
        number
        for number in signal.Signals
        if is_main
        and number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        for number in numbers:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:  # This replaces any error that a library has made of the interrupt.
            raise SystemExit(128 + received[0])
