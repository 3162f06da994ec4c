"""Finds and undoes the settings that add processes or files, for user code that would not work with them."""

from typing import Any

from yolotune.domain.settings import Settings


def would_differ(settings: Settings, baseline: Settings) -> bool:
    """Return whether any code would run in another kind of process, or read other files, than in the baseline."""
    added_ranks = settings.kind == "cpu" and settings.ranks > 1
    return (
        added_ranks or bool(settings.workers) != bool(baseline.workers) or bool(settings.val_workers) or settings.staged
    )


def without_refused(settings: Settings, baseline: Settings, refused: dict[str, str]) -> tuple[Settings, list[str]]:
    """Undo the refused settings. Return the new settings and a sentence for each change.

    The number of workers may still change, as long as both the settings and the baseline have some.
    """
    back: dict[str, Any] = {}
    if "workers" in refused and bool(settings.workers) != bool(baseline.workers):
        back = {name: baseline.get(name) for name in ("workers", "val_workers", "prefetch")}
    elif "workers" in refused and settings.val_workers and not baseline.workers:
        back = {"val_workers": None}
    if "ranks" in refused and settings.kind == "cpu" and settings.ranks > 1:
        back |= {"ranks": 1, "threads": settings.threads and settings.threads * settings.ranks, "pin": False}
    if "staged" in refused:
        back["staged"] = False
    changed = settings.differences(kept := settings.but(**back))
    shown = (name for name in changed if name in {"workers", "ranks", "staged"} or back.keys() == {name})
    return kept, [
        f"Not applied: {name}={changed[name]}, because {refused[name.removeprefix('val_')]}." for name in shown
    ]
