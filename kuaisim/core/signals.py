"""Stopping in good order when a scheduler, `kill` or a closed terminal asks for it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


@contextmanager
def exiting_on(*numbers: signal.Signals) -> Iterator[None]:
    """Make these signals interrupt the block as Ctrl-C does, and then exit with 128 + the signal.

    A signal that the program handles or ignores itself, as under `nohup`, is left alone.
    """
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        # `timeout` and shells send their signal twice, and the clean-up has to finish. Only a
        # second Ctrl-C cuts it short.
        if len(received) == 1 or received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # No other may set a handler.
    replaced = {
        number: signal.signal(number, interrupt)
        for number in numbers
        if is_main and signal.getsignal(number) in _DEFAULT_HANDLERS
    }
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
        if received:  # This replaces any error that a library, such as DuckDB, has made of it.
            raise SystemExit(128 + received[0]) from None
