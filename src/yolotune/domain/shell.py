"""Formats commands for the user's shell: cmd.exe on Windows, and a POSIX shell elsewhere."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass


def _quote_for_cmd(word: str) -> str:
    """Quote one word for cmd.exe.

    cmd.exe expands %NAME% even in quotes, so each % stays outside them: no variable's name begins with a quote. The
    program then splits the line by the C runtime's rules, in which backslashes are special only before a quote.
    """
    if re.fullmatch(r"[\w@+=:./\\-]+", word):
        return word
    parts = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", part) for part in word.split("%"))
    return "%".join(f'"{part}"' for part in parts)


@dataclass(frozen=True)
class Shell:
    system: str
    """The operating system, as `platform.system()` names it."""

    @property
    def is_cmd(self) -> bool:
        return self.system == "Windows"

    def command(self, words: Iterable[str]) -> str:
        return " ".join(map(_quote_for_cmd if self.is_cmd else shlex.quote, words))

    def path(self, *parts: str) -> str:
        joined = "/".join(parts)
        return joined.replace("/", "\\") if self.is_cmd else joined

    def comment(self, text: str) -> str:
        """Format text as a comment line."""
        return f"rem {text}" if self.is_cmd else f"# {text}"

    def remarked(self, command: str, remark: str) -> str:
        return f"{command}  {'& ' * self.is_cmd}{self.comment(remark)}"


def printable(text: object) -> str:
    """Return the text as one line, with every character escaped that could end a comment or control a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
