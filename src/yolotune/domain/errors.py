"""Errors that reach the user as a cause and a fix."""


class YolotuneError(Exception):
    """A run failed, or nothing stable was found."""

    exit_code = 1

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}"


class InputError(YolotuneError):
    """A file, option or argument cannot be used as given."""

    exit_code = 2
