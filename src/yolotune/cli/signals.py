"""What a signal does to a command: it unwinds, which ends its children and clears its scratch folder."""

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
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, unwind)


def leave_to_python() -> None:
    """For a user's script, which ends on a signal as it would without us. The next command clears what that leaves."""
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
