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


WITHOUT = "YOLOTUNE_WITHOUT"
"""The environment variable that names accelerations which a run leaves out, whatever its plan says."""


class CaptureError(YolotuneError):
    """A failed CUDA graph capture has ended a run. `again` has the arguments with which a new process continues it."""

    def __init__(self, cause: str, fix: str, again: dict[str, str] | None = None) -> None:
        super().__init__(cause, fix)
        self.again = again or {}
