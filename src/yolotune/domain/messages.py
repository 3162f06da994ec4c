"""Prints yolotune's messages during training. A failed write never ends the run or changes its exit code."""

import contextlib
import io
import os
import sys
from typing import Any

from yolotune.domain.shell import printable


class _Stderr(io.TextIOBase):
    """Writes to stderr past its buffer. Python would keep unwritten text there, and fail again at exit."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream: Any = sys.stderr
            is_pythons_own = stream is sys.__stderr__
            if not is_pythons_own:
                stream.write(text)
                stream.flush()
            else:
                stream.flush()
                with open(
                    stream.fileno(), "w", encoding=stream.encoding, errors="backslashreplace", closefd=False
                ) as file:
                    file.write(text)
        return len(text)

    def isatty(self) -> bool:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return sys.stderr.isatty()
        return False


STDERR = _Stderr()


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        STDERR.write(f"yolotune: {printable(message)}\n")
