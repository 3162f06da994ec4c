"""Sums up one setting's trials: its rate, where its epoch goes, and what limits it."""

from collections.abc import Callable
from itertools import groupby
from statistics import fmean, geometric_mean

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.limits import TimeSpent
from yolotune.domain.result import Answer, Verdict
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Costs, Status, Trial, Usage
from yolotune.tuning.predict import footprint
from yolotune.tuning.predict.rates import load_seconds
from yolotune.tuning.search.confirm import Comparison
from yolotune.tuning.search.ledger import Ledger


def _split(context: Context, settings: Settings, costs: Costs, wait: float) -> dict[str, float]:
    """Split an epoch's training seconds into parts. The loader's three parts share only the time the device waited."""
    images, load = context.data.train_images, costs.load
    if context.job.task == "classify":
        load = min(0.8 * costs.loader, load_seconds(context, settings))
    source = knobs.images(context, settings)
    read = min(load, source.read_seconds) if source.decode_seconds else load
    scale = images * wait / costs.loader if costs.loader else 0.0
    transfer = min(costs.transfer, costs.device)
    return {
        "reading": scale * read,
        "decoding": scale * (load - read),
        "augmenting": scale * (costs.loader - load),
        "transfer": images * transfer,
        "compute": images * (costs.device - transfer),
    }


def _closed_split(context: Context, settings: Settings, costs: Costs, augment: float) -> dict[str, float]:
    closed = Costs(costs.device, costs.transfer, costs.trainer_cpu, costs.load, min(augment, costs.augment))
    wait = closed.loader / settings.ranks
    if settings.workers:
        wait = max(0.0, wait / min(settings.workers, context.machine.cpu.usable) - costs.device)
    return _split(context, settings, closed, wait)


def _limit(settings: Settings, epoch: float, rest: dict[str, float], waiting: float) -> str:
    training, overlaps = epoch - sum(rest.values()), bool(settings.workers) or settings.kind != "cpu"
    return TimeSpent(training * waiting, training * (1 - waiting), rest["validation"], rest["gap"], overlaps).limit


def _usage(trials: list[Trial]) -> tuple[Usage, ...]:
    total: dict[str, Usage] = {}
    for use in (use for trial in trials for use in trial.accelerations):
        was = total.get(use.name, Usage(use.name))
        counts = was.ran + use.ran, was.fell_back + use.fell_back
        total[use.name] = Usage(use.name, *counts, use.reason or was.reason, use.check or was.check, use.counted)
    return tuple(total.values())


def _evidence(ledger: Ledger, settings: Settings, verdict: Verdict, comparison: Comparison | None) -> list[Trial]:
    """Return the trials that the answer rests on. Screening's winner was lucky too, so prefer later ones."""
    timed = ledger.timed(settings)
    if comparison:
        return [trial for trial in timed if trial.round in comparison.rounds]
    screened = [trial for trial in timed if not trial.round]
    confirmed = [trial for trial in timed if trial.round and verdict in {"baseline", "keep", "noisy"}]
    return confirmed or [trial for trial in screened if trial.sweep_id == screened[-1].sweep_id]


def _mean_of_rounds(trials: list[Trial], value: Callable[[Trial], float | None]) -> float:
    """Return the geometric mean in which every round counts once, as it does in the speed-up."""
    rounds = groupby(trials, lambda trial: trial.round)
    return geometric_mean(geometric_mean(value(trial) or 0.0 for trial in each) for _, each in rounds)


def summarise(ledger: Ledger, settings: Settings, verdict: Verdict, comparison: Comparison | None = None) -> Answer:
    context, trials = ledger.context, _evidence(ledger, settings, verdict, comparison)
    if not trials:
        status: Status = next((t.status for t in ledger.trials if t.requested == settings and not t.ok), "budget")
        return Answer(settings, verdict, status)

    def mean(value: Callable[[Trial], float | None]) -> float:
        return fmean(value(trial) or 0.0 for trial in trials)

    costs = Costs(*(fmean(getattr(t.costs, name) for t in trials) for name in Costs.__dataclass_fields__))
    waiting, epoch = mean(lambda t: t.wait_share), _mean_of_rounds(trials, lambda t: t.epoch_seconds)
    rest = {"validation": mean(lambda t: t.val_seconds), "gap": mean(lambda t: t.gap_seconds)}
    split = _split(context, settings, costs, costs.device * waiting / (1 - waiting)) | rest
    scale = epoch / sum(split.values())
    stress_test, closed = ledger.stress_test_of(settings), {}
    if (
        stress_test
        and stress_test.closed_augment_seconds is not None
        and context.job.has_mosaic
        and context.job.arg("close_mosaic")
    ):
        closed = _closed_split(context, settings, costs, stress_test.closed_augment_seconds) | rest
    against, setup = (
        ledger.obstacle(settings),
        mean(lambda t: t.setup_seconds) + (stress_test.check_seconds if stress_test else 0),
    )
    return Answer(
        settings=settings,
        verdict=verdict,
        status=against[0] if against else "ok",
        images_per_second=_mean_of_rounds(trials, lambda t: t.images_per_second),
        epoch_seconds=epoch,
        job_seconds=setup + (context.job.training_seconds or context.job.epochs * epoch),
        epochs=context.job.epochs_at(epoch),
        setup_seconds=setup,
        speedup=comparison.speedup if comparison else None,
        interval=comparison.interval if comparison else None,
        pairs=comparison.pairs if comparison else 0,
        rounds=comparison.rounds if comparison else (),
        stress_tested=stress_test is not None,
        limit=_limit(settings, epoch, rest, waiting),
        wait_share=waiting,
        ceiling=1 / costs.device,
        split={part: seconds * scale for part, seconds in split.items()},
        closed_split={part: seconds * scale for part, seconds in closed.items()},
        footprint=footprint.project(context, settings, ledger.trials),
        accelerations=_usage([trial for trial in ledger.trials if trial.requested == settings]),
    )
