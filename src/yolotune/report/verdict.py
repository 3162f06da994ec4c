"""Builds the verdict: the short summary of a sweep that ends the terminal output and opens the HTML report."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from yolotune import knobs
from yolotune.advice import gains, notes
from yolotune.advice.gains import Change
from yolotune.domain.result import Result
from yolotune.domain.shell import printable
from yolotune.domain.units import duration
from yolotune.report import words

_COLUMNS, _ROWS = 80, 22  # a 24-row terminal, minus a blank line and the prompt
_FEWEST_CHANGES = 2
Line = tuple[str, str]
"""A line's text and its role: headline, heading, text, caution, change, command or quiet."""


@dataclass(frozen=True)
class Verdict:
    headline: str
    worth: str = ""
    cautions: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    learning: tuple[str, ...] = ()
    command: str = ""
    alternative: tuple[str, str] | None = None
    """A sentence on the gain of the config alone, and the command that trains with it."""


def _time_saved(result: Result) -> str:
    baseline, plan = result.baseline, result.plan
    if not (plan and plan.job_seconds and plan.epoch_seconds):
        return ""
    gained = plan.speedup and plan.speedup > 1 and baseline and baseline.setup_seconds is not None
    if not gained or result.job.training_seconds:
        return f"The job takes a projected {duration(plan.job_seconds)}, at {duration(plan.epoch_seconds)} an epoch."
    assert baseline and baseline.setup_seconds is not None and plan.speedup
    before = baseline.setup_seconds + result.job.epochs * plan.epoch_seconds * plan.speedup
    sure = f" (95% sure of {plan.interval[0]:.2f}× to {plan.interval[1]:.2f}×.)" if plan.interval else ""
    saving = f"saves {duration(before - plan.job_seconds)}" if before > plan.job_seconds else "saves no time"
    return (
        f"That {saving}: {result.job.epochs} epochs take a projected {duration(plan.job_seconds)} "
        f"in place of {duration(before)}.{sure}"
    )


def _learning(result: Result) -> tuple[str, ...]:
    assert result.baseline and result.plan
    before, after = result.baseline.settings, result.plan.settings
    only_rounding = after != before and all(knobs.BY_NAME[name].only_rounds for name in after.differences(before))
    return knobs.effects_on_learning(result, before, after) or ("Only rounding can differ.",) * only_rounding


def _commands(result: Result, config: Path | None) -> tuple[str, tuple[str, str] | None]:
    assert result.config and result.plan
    if config is None:
        return "", None
    command, stock = result.machine.shell.command, result.config
    plainly = command(["yolo", "train", f"cfg={config}"])
    if result.plan.settings == stock.settings and not result.job.trainer:
        return plainly, None
    gains_too = stock.verdict in {"faster", "unconfirmed"} and stock.speedup and not result.job.trainer
    unsure = ", unconfirmed" * (stock.verdict == "unconfirmed")
    alternative = f"Or with plain Ultralytics, {words.ratio(stock)}{unsure}:", plainly
    return command(["yolotune", "train", str(config.with_suffix(".plan.yaml"))]), alternative if gains_too else None


def of(result: Result, config: Path | None) -> Verdict:
    """Build a result's verdict. `config` is the path of the written config; without it, there is no command."""
    headline = "Simulated: " * result.simulated + words.headline(result)
    if result.interrupted:
        best = words.best_so_far(result.trials)
        return Verdict("Interrupted. The same command goes on from here.", best)
    cautions = tuple(notes.cautions(result))
    if not (result.config and result.plan and result.baseline):
        return Verdict(headline, cautions=cautions)
    if not (found := gains.changes(result)) and (moved := result.plan.settings.differences(result.baseline.settings)):
        listed = ", ".join(knobs.BY_NAME[name].in_words(result.plan.settings) for name in moved)
        cautions = (*cautions, f"Changed: {listed}.")
    return Verdict(headline, _time_saved(result), cautions, tuple(found), _learning(result), *_commands(result, config))


def _merged(changes: Sequence[Change], most: int) -> tuple[Change, ...]:
    if len(changes) <= most:
        return tuple(changes)
    rest = changes[most - 1 :]
    together = Change(f"{len(rest)} more changes", math.prod(each.factor for each in rest), rest[-1].epoch_seconds)
    return *changes[: most - 1], together


def _lines(verdict: Verdict, more: str) -> list[Line]:
    lines = [(verdict.headline, "headline"), (verdict.worth, "text")]
    lines += [(caution, "caution") for caution in verdict.cautions]
    if verdict.changes:
        lines.append(("What did it (shares estimated from the trials):", "heading"))
        before = verdict.changes[0].epoch_seconds * verdict.changes[0].factor
        for change in verdict.changes:
            times = f"{duration(before)} to {duration(before := change.epoch_seconds)}"
            lines.append((f"{change.factor:.2f}×  {times:<18}  {change.words}", "change"))
    if verdict.learning:
        lines.append((f"Learning: {' '.join(verdict.learning)}", "text"))
    if verdict.command:
        lines += [("Train with:", "heading"), (verdict.command, "command")]
    if verdict.alternative:
        lines += [(verdict.alternative[0], "text"), (verdict.alternative[1], "command")]
    return [line for line in (*lines, (more, "quiet")) if line[0]]


def _height(lines: Sequence[Line]) -> int:
    """Count the terminal rows that the lines take, allowing for indents and the blank line above each heading."""
    texts = ((printable(text), role) for text, role in lines)
    return sum(
        -(-(len(text) + 4) // _COLUMNS)
        if role == "command"
        else len(textwrap.wrap(text, _COLUMNS - 2 * (role == "change"), break_on_hyphens=False)) + (role == "heading")
        for text, role in texts
    )


def on_one_screen(verdict: Verdict, more: str) -> list[Line]:
    """Return the verdict's lines, dropping the least important until they fit. `more` says where to find the rest."""
    shorter = [replace(verdict, changes=_merged(verdict.changes, most)) for most in range(5, _FEWEST_CHANGES - 1, -1)]
    shorter.append(last := replace(shorter[-1], alternative=None))
    for count in range(len(verdict.cautions) - 1, 0, -1):
        shorter.append(last := replace(last, cautions=(*verdict.cautions[:count], "The report has more to note.")))
    shorter.append(replace(last, learning=(*verdict.learning[:1], "The report has more.")))
    return next((lines for each in shorter if _height(lines := _lines(each, more)) <= _ROWS), _lines(shorter[-1], more))
