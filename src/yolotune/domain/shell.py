"""Commands as the user's shell takes them: cmd.exe on Windows, and a POSIX shell elsewhere."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass


def _for_cmd(word: str) -> str:
    """cmd.exe expands %NAME% even in quotes, so each % stays outside them: no variable's name begins with a quote.

    The program then splits the line by the C runtime's rules, in which backslashes are special only before a quote.
    """
    if re.fullmatch(r"[\w@+=:./\\-]+", word):
        return word
    parts = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", part) for part in word.split("%"))
    return "%".join(f'"{part}"' for part in parts)


@dataclass(frozen=True)
class Shell:
    system: str
    """As `platform.system()` names it."""

    @property
    def is_cmd(self) -> bool:
        return self.system == "Windows"

    def command(self, words: Iterable[str]) -> str:
        return " ".join(map(_for_cmd if self.is_cmd else shlex.quote, words))

    def path(self, *parts: str) -> str:
        joined = "/".join(parts)
        return joined.replace("/", "\\") if self.is_cmd else joined

    def comment(self, text: str) -> str:
        """A line of its own."""
        return f"rem {text}" if self.is_cmd else f"# {text}"

    def remarked(self, command: str, remark: str) -> str:
        return f"{command}  {'& ' * self.is_cmd}{self.comment(remark)}"


def printable(text: object) -> str:
    """One line, in which no character can end a comment or steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
