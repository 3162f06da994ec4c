"""Builds the notes and cautions that accompany a sweep's verdict."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from yolotune import knobs
from yolotune.advice import drift
from yolotune.domain import objects
from yolotune.domain.job import Context
from yolotune.domain.machine import Cpu, Machine
from yolotune.domain.protocol import Survey
from yolotune.domain.result import Result
from yolotune.domain.script import FAILS_LATER
from yolotune.domain.trial import STRESS_TEST
from yolotune.domain.units import size
from yolotune.knobs.costs import rules
from yolotune.knobs.validation import validated_share
from yolotune.tuning.predict import footprint
from yolotune.tuning.predict.rates import Rates
from yolotune.tuning.search.confirm import ENOUGH_ROUNDS, LEAST_GAIN
from yolotune.tuning.search.ledger import budget_pays

_SUGGESTED_VAL_EVERY, _WORTH_SAYING = 5, 0.1  # guesses; the second is a share of the job's time


def on_setup(context: Context, survey: Survey, probed: Machine, untrained: Mapping[str, str]) -> Iterator[str]:
    if survey.simulated:
        yield "SIMULATED: this job's trainer stands in for a device. No figure here is of real hardware."
    if warning := drift.copy_too_small(context.data.shrunk_to, context.job):
        yield f"Warning: {warning}"
    for key in objects.unsaved(context.job.args):
        yield f"{key}= holds Python objects that no file can store. Pass it again when you train."
    for weights, architecture in untrained.items():
        yield (
            f"{weights} is not on this machine, so the sweep used its architecture, {architecture}, "
            "untrained. Validation may take a different time with the weights; --download fetches them."
        )
    if probed.gpus and not survey.gpus and context.job.device is None:
        yield "There is a GPU, but torch cannot use it, so this is a sweep of the CPU. `yolotune doctor` says why."


def on_load(busy: float, cpu: Cpu) -> Iterator[str]:
    if busy > max(0.6, 0.25 * cpu.usable):
        yield f"The machine is busy: others were using {busy:.1f} of its {cpu.usable} cores. Timings will be noisy."


def _on_learning(result: Result) -> Iterator[str]:
    assert result.baseline and result.config and result.plan
    said = []
    for name, answer in (("command" if result.job.script else "config", result.config), ("plan", result.plan)):
        for knob, value in answer.settings.differences(result.baseline.settings).items():
            if (effect := knobs.BY_NAME[knob].learning(result, answer.settings)) and (knob, effect) not in said:
                said.append((knob, effect))
                yield f"The {name} has {knob}={','.join(value) if isinstance(value, tuple) else value}. {effect}"


def _on_comparisons(result: Result) -> Iterator[str]:
    assert result.plan
    best, top = result.plan.settings, rules.job_effective_batch(result)
    timed = [trial for trial in result.trials if trial.timed]

    def fastest(**values: object) -> float:
        alike = (t for t in timed if all(getattr(t.requested, k) == v for k, v in values.items()))
        return max((t.images_per_second or 0.0 for t in alike), default=0.0)

    ranks = max((trial.requested.ranks for trial in timed), default=1)
    if best.kind == "cuda" and ranks > 1 and (one := fastest(ranks=1)):
        ratio = fastest(ranks=ranks) / one
        yield f"{ranks} GPUs trained {ratio:.2f}× as fast as one: a scaling efficiency of {ratio / ranks:.0%}."
    if (cpu := fastest(device="cpu")) and (mps := fastest(device="mps")):
        yield f"MPS trained at {mps:.1f} images/s and the CPU at {cpu:.1f}."
    if best.batch <= top and (large := fastest(batch=2 * top)) and result.plan.images_per_second:
        yield (
            f"batch={2 * top} ran at {large / result.plan.images_per_second:.2f}× the plan's rate in one trial. "
            "It would "
            "double the effective batch and weight decay, so only --large-batch lets it be chosen."
        )


def _on_idle_gpu(result: Result) -> Iterator[str]:
    assert result.plan
    timed = (t for t in result.trials if t.requested == result.plan.settings and t.purpose != STRESS_TEST)
    busy = [t.telemetry.utilisation for t in timed if t.telemetry and t.telemetry.utilisation is not None]
    if busy and fmean(busy) < 50 and result.plan.limit == "device" and not result.job.script:
        yield (
            f"With the plan, the GPU was busy {fmean(busy):.0f}% of the time although data was ready, so the CPU sets "
            "the pace as it launches kernels. A faster GPU would gain little; the graph acceleration, "
            "a larger batch or compile=True may."
        )


def _on_budget(result: Result) -> Iterator[str]:
    assert result.baseline and result.config and result.plan
    waiting = {a.settings for a in (result.config, result.plan) if a.verdict == "unconfirmed"}
    starts = [trial.start_seconds for trial in result.trials if trial.timed and trial.rebuilt == "process"]
    windows = {trial.requested: trial.wall_seconds - trial.start_seconds for trial in result.trials if trial.timed}
    one_round = sum(max(starts, default=0.0) + windows.get(s, 0.0) for s in {result.baseline.settings, *waiting})
    name = "command" if result.job.script else "plan" if result.plan.verdict == "unconfirmed" else "config"
    minutes = math.ceil((max(result.budget_seconds, result.elapsed_seconds) + 5 * one_round) / 60)
    lacked_time = result.elapsed_seconds + ENOUGH_ROUNDS * one_round > result.budget_seconds
    speedup = (result.config if name == "config" else result.plan).speedup
    pays = budget_pays(60 * minutes, result.baseline.job_seconds, speedup)
    if waiting and lacked_time and pays:
        yield f"To confirm the {name}'s gain, run this again with --budget {minutes}m. Its screening is reused."
    elif waiting and not (pays or result.interrupted):
        yield f"The {name}'s gain saves too little to repay the time that confirming it takes."


def _on_disk_cache(result: Result) -> Iterator[str]:
    assert result.config
    now, cached = result.config.settings, result.config.settings.but(cache="disk")
    timings = [trial for trial in result.trials if trial.costs and trial.purpose != STRESS_TEST]
    own = next((trial for trial in timings if trial.requested == now), None)
    if not (own and own.costs) or any(trial.requested.cache == "disk" for trial in result.trials):
        return
    rates = Rates(result.for_epochs_of(own.epoch_seconds or 1), now, own.costs, timings)
    gain = rates.job_seconds(now) / rates.job_seconds(cached)
    what, lacks_it = ("command", script.cache_is_a_switch) if (script := result.job.script) else ("config", False)
    if gain >= LEAST_GAIN and not lacks_it and not footprint.misfit(result, cached, result.headroom):
        yield (
            f"cache=disk would make the {what} an estimated {gain:.2f}× as fast. It was not tried, because it writes "
            f"about {size(knobs.images(result, cached).disk_bytes)} of .npy files into your dataset; "
            "--cache none,ram,disk allows it."
        )


def _on_validation(result: Result) -> Iterator[str]:
    assert result.plan
    plan, rarer = result.plan, result.plan.settings.but(val_every=_SUGGESTED_VAL_EVERY)
    timed = [trial for trial in result.trials if trial.timed and trial.requested == plan.settings]
    if validated_share(result, plan.settings) < 1 or not (timed and plan.job_seconds and plan.epoch_seconds):
        return
    validating = fmean(trial.val_seconds / (trial.epoch_seconds or math.inf) for trial in timed)
    saved = validating * (1 - validated_share(result, rarer)) * (1 - (plan.setup_seconds or 0) / plan.job_seconds)
    if saved >= _WORTH_SAYING:
        yield (
            f"Validation takes {validating:.0%} of the plan's epoch. --val-every {_SUGGESTED_VAL_EVERY} would make the "
            f"job an estimated {1 / (1 - saved):.2f}× as fast; best.pt and early stopping would then see only "
            "those epochs."
        )


def _on_accelerations(result: Result) -> Iterator[str]:
    assert result.plan
    if result.plan.accelerations:
        yield f"In the plan's trials, {'; '.join(map(str, result.plan.accelerations))}."
    for name, reason in {u.name: u.reason for t in result.trials for u in t.accelerations if u.reason}.items():
        yield f"The acceleration {name} fell back to plain Ultralytics in a trial: {reason}"


def _on_unsafe_settings(result: Result) -> Iterator[str]:
    baseline = result.baseline
    if baseline and baseline.status not in {"ok", "budget"}:
        failed = next((t for t in result.trials if t.requested == baseline.settings and not t.ok), None)
        misfit = footprint.misfit(result, baseline.settings, result.headroom, result.trials)
        why = f"{failed.message} {failed.remedy}" if failed else f"{misfit[1]}." if misfit else ""
        yield f"Your own settings are not safe here ({baseline.status}): {why}"


def cautions(result: Result) -> Iterator[str]:
    """Yield the few notes that the user must read before training, the most serious first."""
    if result.plan and not result.plan.stress_tested:
        yield "Not stress-tested: the time ran out. Raise --budget."
    yield from _on_unsafe_settings(result)
    yield from (finding.message for finding in result.findings if finding.severity == "error")
    yield from (note for note in result.notes if FAILS_LATER in note)
    if result.baseline and result.config and result.plan:
        yield from dict.fromkeys(filter(None, (knob.note(result, result.plan.settings) for knob in knobs.KNOBS)))
        if result.plan.verdict == "unconfirmed":
            yield from (note for note in _on_budget(result) if note in result.notes)


def on_result(result: Result, confirming: bool = True) -> Iterator[str]:
    if reused := sum(trial.reused for trial in result.trials):
        yield (
            f"{reused} of {len(result.trials)} trials come from the journal of an earlier run; "
            "--fresh measures them anew."
        )
    yield from _on_unsafe_settings(result)
    if not (result.config and result.plan):
        return
    yield from _on_learning(result)
    yield from _on_comparisons(result)
    yield from _on_idle_gpu(result)
    yield from _on_disk_cache(result)
    yield from () if result.job.script else _on_validation(result)
    if confirming:
        yield from _on_budget(result)
    chosen = (result.config.settings, result.plan.settings)
    yield from dict.fromkeys(filter(None, (knob.note(result, s) for knob in knobs.KNOBS for s in chosen)))
    yield from _on_accelerations(result)
