"""Builds the messages that say what yolotune changed in a script's call."""

from collections.abc import Iterator

from yolotune import knobs
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings


def reason(error: Exception) -> str:
    return error.cause if isinstance(error, YolotuneError) else f"{type(error).__name__}: {error}"


def _change(name: str, before: object, after: object) -> str:
    if isinstance(after, tuple):
        return f"{name}={','.join(after) or 'none'}"
    return f"{name}={after}" + f" (was {before})" * (name in knobs.ARGUMENTS and before is not None)


def listed(before: Settings, after: Settings) -> str:
    return ", ".join(_change(name, before.get(name), value) for name, value in after.differences(before).items())


def lines(context: Context, baseline: Settings, settings: Settings) -> Iterator[str]:
    changed = settings.differences(baseline)
    yield f"Changed: {listed(baseline, settings)}." if changed else "Nothing is changed."
    if effects := knobs.effects_on_learning(context, baseline, settings):
        yield " ".join(effects)
    yield from filter(None, (knobs.BY_NAME[name].note(context, settings) for name in changed))
