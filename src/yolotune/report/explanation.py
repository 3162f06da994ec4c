"""Prints the output of `yolotune explain`."""

from statistics import fmean

from yolotune.domain.explanation import Epoch, Explanation, Limit
from yolotune.domain.units import duration
from yolotune.report.terminal import Screen

# What each limit means, and what helps.
_LIMITS: dict[Limit, tuple[str, str]] = {
    "loader": (
        "the loader. Training waits for images to be decoded and augmented",
        "More workers, a cache, or a copy of the dataset at the training size would help.",
    ),
    "storage": (
        "storage. Training waits for images to be read",
        "A copy on a local disk would help; `yolotune stage` makes one.",
    ),
    "device": (
        "the device. Computing the steps takes most of the time",
        "Lower precision, more cores or a smaller model may help. A faster loader saves only the time spent loading.",
    ),
    "launches": (
        "Python, which cannot launch work as fast as the GPU does it",
        "A faster GPU would not help. A larger batch, or the graph acceleration, would.",
    ),
    "validation": ("validation", "`yolotune sweep --val-every 5` validates less often."),
    "checkpoint": ("saving checkpoints", "A local disk for the run's folder would help."),
}
_ROWS, _WIDTH = 8, 40


def _chart(epochs: tuple[Epoch, ...]) -> list[tuple[str, str, str]]:
    """Return the rows of a bar chart of epoch times: the first epoch alone, then the others in a few equal groups."""
    step = max(1, -(-(len(epochs) - 1) // (_ROWS - 1)))
    stretches = [epochs[:1], *(epochs[start : start + step] for start in range(1, len(epochs), step))]
    times = [fmean(epoch.seconds for epoch in stretch) for stretch in stretches]
    names = ["–".join(map(str, dict.fromkeys((each[0].number, each[-1].number)))) for each in stretches]
    return [(n, duration(t), "#" * round(_WIDTH * t / max(times))) for n, t in zip(names, times, strict=True)]


def show(screen: Screen, explanation: Explanation) -> None:
    if explanation.epochs:
        screen.table(("epochs", "each", ""), _chart(explanation.epochs))
    if explanation.settings:
        screen.paragraph(f"It ran with {', '.join(f'{k}={v}' for k, v in explanation.settings.items())}.")
    screen.findings(explanation.findings)
    if explanation.observation is None:
        screen.line()
    if explanation.epoch_seconds:
        screen.paragraph(f"An epoch takes {duration(explanation.epoch_seconds)}.", "bold")
    meaning, remedy = _LIMITS[explanation.limit] if explanation.limit else ("", "")
    screen.paragraph(f"The limit is {meaning}." if meaning else "Cannot tell what the limit is.", "bold")
    for line in explanation.evidence:
        screen.paragraph(line, indent=2)
    if remedy:
        screen.paragraph(remedy)
    if explanation.command:
        screen.line("To find faster settings for this job:")
        screen.command(explanation.command)
    elif remedy:
        screen.paragraph("To have that timed, start it as `yolotune run SCRIPT.py` or `yolotune train key=value ...`.")
