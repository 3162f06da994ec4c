"""Turns SIGTERM and SIGHUP into a normal exit, so that a command stops its children and deletes its scratch folder."""

import os
import signal
import sys

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def unwind_on_signals() -> None:
    owner = os.getpid()

    def unwind(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a forked loader worker
            os._exit(128 + number)
        sys.exit(128 + number)

    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:  # an ignored signal stays ignored, as under nohup
            signal.signal(number, unwind)


def restore_default_handlers() -> None:
    """Restore the default handlers, so that a signal ends the user's script as it would without yolotune.

    The next yolotune command deletes any scratch files left behind.
    """
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
