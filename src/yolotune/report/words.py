"""Builds the sentences and table rows that the terminal, the config's comments and the HTML page share."""

import math
from collections.abc import Sequence
from pathlib import Path

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.machine import Machine
from yolotune.domain.result import Answer, Result
from yolotune.domain.trial import STRESS_TEST, Trial
from yolotune.domain.units import duration, size
from yolotune.tuning.search.ledger import budget_pays, needed_minutes

TRIAL_COLUMNS = (
    "#",
    "purpose",
    "workers",
    "batch",
    "cache",
    "amp",
    "ranks",
    "also",
    "images/s",
    "waiting",
    "RAM",
    "shm",
    "GPU",
    "status",
)
CHECK_COLUMNS = ("", "in the plan", "its check", "deviation", "tolerance", "ran", "fell back", "")
ANSWER_COLUMNS = ("", "images/s", "epoch", "whole job", "against your settings")


def _known(value: object) -> str:
    return "unknown" if value is None else {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def _arm_rows(machine: Machine) -> list[tuple[str, str, str]]:
    return [
        ("CPU SVE", _known(machine.cpu.sve), ""),
        ("CPU clusters", _known(len(machine.cpu.clusters) or None), ""),
        ("Page size", size(machine.memory.page_bytes), ""),
    ]


def machine_rows(machine: Machine) -> list[tuple[str, str, str]]:
    """Return a row for each resource: its name, its amount, and the source of that figure."""
    cpu, memory, shm = machine.cpu, machine.memory, machine.shm
    rows = [
        ("System", f"{machine.system} {machine.arch}, {_known(cpu.label)}", ""),
        ("CPUs", f"{cpu.usable} usable, of {cpu.logical} logical and {_known(cpu.physical)} physical", cpu.source),
        ("NUMA nodes", _known(len(cpu.numa) or None), ""),
        ("CPU bf16", _known(cpu.bf16), ""),
        *([] if machine.is_x86 else _arm_rows(machine)),
        ("RAM", f"{size(memory.available_bytes)} available of {size(memory.total_bytes)}", memory.source),
        ("Shared memory", f"{size(shm.free_bytes)} free of {size(shm.total_bytes)}", shm.source),
        ("Open files", _known(machine.open_files), "ulimit -n"),
    ]
    for gpu in machine.gpus:
        pool = ", shared with RAM" * gpu.unified
        rows.append(
            (
                f"GPU {gpu.index}",
                f"{_known(gpu.name)}, {size(gpu.free_bytes)} free of {size(gpu.total_bytes)}{pool}",
                machine.gpu_source,
            )
        )
    return rows if machine.gpus else [*rows, ("GPU", "Apple MPS" if machine.mps else "none", machine.gpu_source)]


def job_lines(context: Context) -> list[str]:
    job, data = context.job, context.dataset
    model = f"{job.script.path}, {job.model}" if job.script else job.model
    lines = [f"Job: {model} ({job.task}), imgsz {job.imgsz}, {job.epochs} epochs, on {context.machine.label}"]
    if data:
        checked = "all" if data.sampled == data.train_images else "a sample of"
        lines += [
            f"Train: {data.train_images} images in {', '.join(data.train)}",
            f"Val: {data.val_images} images in {', '.join(data.val)}",
            f"Of {checked} {data.sampled} training images: {data.corrupt} corrupt, "
            f"{data.missing_labels} without labels, "
            f"{data.empty_labels} with empty labels",
        ]
    return lines


def trial_row(number: int, trial: Trial) -> tuple[str, ...]:
    s, timed = trial.requested, trial.timed
    peaks = (size(peak) if peak else "-" for peak in (trial.peak_ram_bytes, trial.peak_shm_bytes, trial.peak_gpu_bytes))
    rates = (f"{trial.images_per_second:.1f}", f"{trial.wait_share:.0%}") if timed else ("-", "-")
    extras = " ".join(filter(None, ("mps" * (s.kind == "mps"), s.extras())))
    return (
        *map(str, (number, plain_word(trial.purpose), s.workers, s.batch, s.cache, s.amp, s.ranks)),
        extras,
        *rates,
        *peaks,
        trial.status,
    )


def time_left(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"at most {minutes}:{rest:02} left"


def best_so_far(trials: Sequence[Trial]) -> str:
    """Describe the fastest epoch so far, and compare it with the first trial, which has the user's settings."""
    if not (timed := [trial for trial in trials if trial.timed]):
        return ""
    best = min(trial.epoch_seconds or math.inf for trial in timed)
    own = f"; your settings take {duration(trials[0].epoch_seconds)}" if trials[0].timed else ""
    return f"Best so far: a projected {duration(best)} an epoch{own}."


def ratio(answer: Answer) -> str:
    """Describe the speed-up, with the epoch times of the answer and of the user's settings in the same rounds."""
    after, speedup = answer.epoch_seconds or 0, answer.speedup or 1
    return f"{speedup:.2f}× as fast: a projected {duration(after)} an epoch in place of {duration(after * speedup)}"


def gain(answer: Answer) -> str:
    if answer.verdict == "baseline":
        return "" if answer.status == "ok" else f"fails: {answer.status}"
    fixed = {"keep": "the same as your settings", "noisy": "too noisy to tell: keep your settings"}
    if answer.verdict == "keep" and answer.alternatives == 0:
        return "your settings: nothing else was timed"
    if answer.verdict in fixed:
        return fixed[answer.verdict]
    reason = {
        "pinned": "with the values that you fixed",
        "rescued": "runs where yours is not safe",
        "unconfirmed": "unconfirmed",
    }
    parts = [ratio(answer)] if answer.speedup else []
    if answer.interval:
        low, high = answer.interval
        parts.append(f"(95%: {low:.2f}–{high:.2f}, timed {answer.pairs} times against your settings)")
    return " ".join([*parts, reason.get(answer.verdict, "")]).strip()


def answers(result: Result) -> dict[str, Answer]:
    named = {"baseline": result.baseline, "config": result.config, "plan": result.plan}
    named = {"baseline": result.baseline, "command": result.plan} if result.job.script else named
    return {name: answer for name, answer in named.items() if answer}


def answer_row(name: str, answer: Answer, timed: bool = False) -> tuple[str, ...]:
    """Return an answer's table row. Set `timed` for a job with `time=`, where the gain is more epochs."""
    if answer.images_per_second is None:
        return name, "-", "-", "-", gain(answer)
    return (
        name,
        f"{answer.images_per_second:.1f}",
        duration(answer.epoch_seconds),
        duration(answer.job_seconds) + f" ({answer.epochs} epochs)" * timed,
        gain(answer),
    )


def answer_rows(result: Result) -> list[tuple[str, ...]]:
    timed = bool(result.job.training_seconds)
    return [answer_row(name, answer, timed and bool(answer.epochs)) for name, answer in answers(result).items()]


def rounded(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def check_rows(result: Result) -> list[tuple[str, ...]]:
    """Return a row for each acceleration that any trial used. Only a stress test runs their checks."""
    planned = {use.name: use for use in result.plan.accelerations} if result.plan else {}
    tried = sorted(
        (use for trial in result.trials for use in trial.accelerations), key=lambda u: bool(u.check or u.reason)
    )
    rows: list[tuple[str, ...]] = []
    for name, use in ({use.name: use for use in tried} | planned).items():
        check = use.check
        found = (check.status, rounded(check.deviation), rounded(check.tolerance)) if check else ("not run", "-", "-")
        rows.append((name, _known(name in planned), *found, f"{use.ran} {use.counted}", str(use.fell_back), use.reason))
    return rows


def _nothing_else_timed(result: Result) -> str:
    assert result.plan
    others = [t for t in result.trials if t.requested != result.plan.settings and t.status != "budget"]
    if others:
        return f"Nothing else was timed: the {len(others)} other trials failed. Your own settings run."
    minutes = needed_minutes(result.trials[0].wall_seconds)
    if 60 * minutes <= result.budget_seconds:
        return "Nothing else was timed: your lists and the preset left nothing that promised a gain."
    advice = f"About --budget {minutes}m is needed to tell."
    if not budget_pays(60 * minutes, result.plan.job_seconds):
        advice = "The job is too short to repay a longer sweep."
    return f"Nothing else was timed, so a gain is not ruled out. {advice}"


def _more_epochs(result: Result) -> str:
    seconds, before, after = result.job.training_seconds, result.baseline, result.plan
    if not (seconds and before and before.epochs and after and after.speedup):
        return ""
    more = round(before.epochs * after.speedup)
    return f" The job still lasts {duration(seconds)}, and fits about {more} epochs in place of {before.epochs}."


def name_of_the_best(result: Result) -> str:
    return "command" if result.job.script else "plan"


def headline(result: Result) -> str:
    plan = result.plan
    if plan is None:
        return "Nothing stable was found."
    if plan.verdict == "faster":
        name = "config" if plan == result.config and not result.job.script else name_of_the_best(result)
        return f"The {name} trains {ratio(plan)}.{_more_epochs(result)}"
    if plan.verdict == "unconfirmed":
        return f"The {name_of_the_best(result)} looks {ratio(plan)}. That is unconfirmed.{_more_epochs(result)}"
    if plan.verdict == "keep" and result.trials and all(t.requested == plan.settings for t in result.trials if t.ok):
        return _nothing_else_timed(result)
    return {
        "keep": "Keep your settings: nothing was faster.",
        "noisy": "Keep your settings: the machine is too noisy to tell a gain.",
        "pinned": "These are the best settings among the values that you listed.",
    }.get(plan.verdict, "Your settings are not safe on this machine. These run.")


def bottleneck(answer: Answer) -> str:
    device = {"cpu": "CPU", "mps": "GPU", "cuda": "GPU"}[answer.settings.kind]
    return {"device": device, "checkpoint": "saving of checkpoints"}.get(str(answer.limit), str(answer.limit))


def limit_lines(result: Result) -> list[str]:
    return [
        f"Bottleneck of the {name}: {bottleneck(answer)} ({answer.wait_share:.0%} of training waits for data; "
        f"a perfect loader would give {answer.ceiling:.1f} images/s)."
        for name, answer in answers(result).items()
        if answer.limit and (name == "baseline" or (name != "config" and answer.verdict not in {"keep", "noisy"}))
    ]


def plain_word(name: str) -> str:
    """Return the display name of a trial's purpose or of a part of an epoch. Files keep the internal name."""
    return {STRESS_TEST: "stress test", "gap": "saving checkpoints"}.get(name, name)


def split_line(split: dict[str, float]) -> str:
    total = sum(split.values())
    shown = {part: seconds / total for part, seconds in split.items() if seconds >= 0.005 * total}
    return ", ".join(f"{plain_word(part)} {share:.0%}" for part, share in shown.items())


def stability(result: Result) -> str:
    untested = [name for name, answer in answers(result).items() if name != "baseline" and not answer.stress_tested]
    fits = f"Memory and disk, projected to the full dataset, leave {result.headroom:.0%} headroom."
    if untested:
        return f"Not stress-tested: the time ran out before the {' and the '.join(untested)}. Raise --budget. {fits}"
    ending = "the epoch's end" if result.job.script else "mosaic closing" if result.job.has_mosaic else "a second epoch"
    return (
        "Stable means that it survived the densest labels, optimizer steps, validation, "
        f"a checkpoint and {ending}, "
        f"with a finite loss. {fits} A trial cannot rule out a late NaN, a slow leak or another job taking the memory."
    )


def staging_commands(result: Result, config: Path) -> tuple[str, list[str]] | None:
    """Return a caption and the commands that train plain Ultralytics on a staged copy, if the plan uses one."""
    if not (result.plan and (images := knobs.images(result, result.plan.settings.but(cache="none"))).own_copy):
        return None
    command, job = result.machine.shell.command, result.job
    out = Path(result.staging.path) / job.copy_name(result.data.root)
    stage = ["yolotune", "stage", str(job.data), "--model", job.model, "--imgsz", str(job.imgsz), "--out", str(out)]
    train = ["yolo", "train", f"cfg={config}", f"data={out if job.task == 'classify' else out / 'data.yaml'}"]
    when = f"Plain Ultralytics on a staged copy (an estimated {duration(images.setup_seconds)} to make):"
    return when, [command(stage), command(train)]


def evidence(result: Result, answer: Answer) -> list[str]:
    """Return the comments at the top of a config or a plan."""
    return [
        f"{'Simulated' if result.simulated else 'Measured'} {result.created} on {result.machine.label}:",
        f"{answer.images_per_second:.1f} images/s, limited by the {bottleneck(answer)}; {gain(answer)}.",
        f"Projected: {duration(answer.epoch_seconds)} an epoch, {duration(answer.job_seconds)} in all.",
        "It passed the stress test." if answer.stress_tested else "Not stress-tested: the time ran out.",
    ]
