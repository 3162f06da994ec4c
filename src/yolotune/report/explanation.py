"""Prints the output of `yolotune explain`."""

from statistics import fmean

from yolotune.domain.explanation import Epoch, Explanation
from yolotune.domain.limits import Limit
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


def _pairs(values: dict[str, str]) -> str:
    return ", ".join(value if key == "also" else f"{key}={value}" for key, value in values.items())


def _show_project(screen: Screen, explanation: Explanation) -> None:
    rows = [
        (
            run.name,
            str(run.epochs),
            *(duration(s) if s else "-" for s in (run.epoch_seconds, run.seconds)),
            run.limit or "-",
            _pairs(run.differs),
        )
        for run in explanation.runs
    ]
    screen.table(("run", "epochs", "each", "in all", "limit", "what differed"), rows)
    if explanation.settings:
        screen.paragraph(f"All ran with {_pairs(explanation.settings)}.")
    for line in explanation.evidence:
        screen.paragraph(line, "yellow")
    screen.paragraph("Give one run's folder to see more of it.", "dim")


def show(screen: Screen, explanation: Explanation) -> None:
    if explanation.runs or not (explanation.observation or explanation.command):
        _show_project(screen, explanation)
        return
    if explanation.epochs:
        screen.table(("epochs", "each", ""), _chart(explanation.epochs))
    if explanation.settings:
        screen.paragraph(f"It ran with {_pairs(explanation.settings)}.")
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
        screen.paragraph("`yolotune explain RUN_FOLDER` gives the command that times other settings for this job.")
