"""Makes Ctrl-C end a command quietly, wherever it arrives."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RETRY_SECONDS = 0.02


@contextmanager
def reliable_interrupts() -> Iterator[None]:
    """After Ctrl-C the block raises `KeyboardInterrupt`, and no other error.

    An extension that is being imported turns the interrupt into an `ImportError`. A finalizer or a
    callback from LLVM prints it and carries on, so there it is sent again.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = False
    retries: list[threading.Timer] = []
    usual_hook = sys.unraisablehook

    def interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    def unraisable(details: Any) -> None:
        if isinstance(details.exc_value, KeyboardInterrupt):
            retries.append(threading.Timer(_RETRY_SECONDS, signal.raise_signal, [signal.SIGINT]))
            retries[-1].start()
        elif not pressed:
            usual_hook(details)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = unraisable
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = usual_hook
        if pressed:
            raise KeyboardInterrupt
