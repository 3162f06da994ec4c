"""Estimates a job's time from as few trials as possible: the baseline, and the settings predicted to be best."""

from dataclasses import replace

from yolotune.domain.forecast import JobForecast, Projection
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import OUT_OF_MEMORY, REMEDIES, Measure, Request, Trial
from yolotune.knobs import batch, process
from yolotune.knobs.costs import priors
from yolotune.knobs.process import cost_of_page_faults
from yolotune.tuning.search.answer import summarise
from yolotune.tuning.search.ledger import needed_minutes
from yolotune.tuning.search.moves import predicted_best
from yolotune.tuning.search.stages import Search

_LACKS_ROOM = (*OUT_OF_MEMORY, "disk_full")
_LONGEST_STEP, _FEWEST_IMAGES = 0.3, 4  # estimated seconds per step, and images per rank; chosen by judgement
_QUICK = 2  # a trial is repeated if it takes at most this many windows, not counting its start


def _at_the_full_batch(context: Context, trial: Trial, settings: Settings) -> Trial:
    """Scale a trial with a small batch to the full batch.

    A step's fixed cost is then spread over more images, and the mosaic buffer may hold all of a small dataset.
    """
    effective = trial.effective and trial.effective.but(batch=settings.batch)
    gain = batch.batch_speed(context, settings) / batch.batch_speed(context, trial.requested)
    gain /= cost_of_page_faults(context, settings)
    trial = replace(trial, requested=settings, effective=effective, peak_ram_bytes=None, peak_shm_bytes=None)
    if not (trial.costs and trial.images_per_second and trial.epoch_seconds):
        return trial
    timed = trial.costs
    load = 0.0 if context.resident(settings.rank_batch) else timed.load
    costs = replace(timed, device=timed.device / gain, trainer_cpu=timed.trainer_cpu / gain, load=load)
    not_loading = 0.0 if settings.workers else (timed.load - load) / settings.ranks
    saved = timed.device - costs.device + not_loading
    return replace(
        trial,
        costs=costs,
        images_per_second=1 / (1 / trial.images_per_second - saved),
        epoch_seconds=trial.epoch_seconds - context.data.train_images * saved,
    )


def in_short_steps(context: Context, measure: Measure) -> Measure:
    """Wrap `measure` to time a smaller batch on a CPU, and scale the result to the full batch.

    A large model's step can take minutes there, and the time per image depends little on the batch.
    """

    def shortened(request: Request) -> Trial:
        settings = request.settings
        step = priors.step_seconds(context, settings) / process.thread_speed(context, settings)
        images = max(_FEWEST_IMAGES, int(_LONGEST_STEP / step))
        if settings.kind != "cpu" or 2 * images > settings.rank_batch:
            return measure(request)
        trial = measure(replace(request, settings=settings.but(batch=images * settings.ranks)))
        return _at_the_full_batch(context, trial, settings)

    return shortened


def once_settled(measure: Measure) -> Measure:
    """Wrap `measure` to run a short trial twice and keep the second result.

    A process's first validation and checkpoint map new memory, so they take longer than the later ones.
    """

    def repeated(request: Request) -> Trial:
        first = measure(request)
        if not first.ok or first.wall_seconds - first.start_seconds > _QUICK * request.window_seconds:
            return first
        second = measure(replace(request, repeat=request.repeat + 1, whole_epoch=True))
        return replace(
            second,
            wall_seconds=first.wall_seconds + second.wall_seconds,
            start_seconds=first.start_seconds,
            rebuilt=first.rebuilt,
            peak_shm_bytes=first.peak_shm_bytes,
        )

    return repeated


def _projection(search: Search, settings: Settings) -> Projection:
    answer = summarise(search.ledger, settings, "unconfirmed")
    if answer.status != "ok" or answer.job_seconds is None:
        return Projection(settings, answer.status)
    return Projection(settings, "ok", answer.epoch_seconds, answer.job_seconds)


def quick_estimate(context: Context, options: Options, measure: Measure) -> tuple[JobForecast, tuple[Trial, ...]]:
    search = Search(context, options, in_short_steps(context, once_settled(measure)))
    ledger, screening, space = search.ledger, search.screening, search.plan
    search.time_baseline()
    status = ledger.trials[-1].status
    if status in {"ok", *_LACKS_ROOM} and screening.find_settings_that_run(space, space.enter(search.baseline)):
        belief, start = screening.belief(), screening.best(space)
        assert start
        if (favoured := predicted_best(space, start, belief.rates, ledger.obstacle, belief.log_time)) != start:
            ledger.run(favoured)
    baseline = _projection(search, search.baseline)
    timed = (_projection(search, trial.requested) for trial in ledger.timings)
    plan = min((each for each in timed if each.job_seconds), key=lambda each: each.job_seconds or 0, default=None)
    against = ledger.obstacle(search.baseline)
    fits = True if plan else False if baseline.status in _LACKS_ROOM else None
    job, failed = context.job, replace(baseline, settings=None)
    reason = (against and against[1]) or REMEDIES.get(baseline.status, "")
    tuning = min(Options.budget, 60 * needed_minutes(ledger.fresh_cost(search.baseline)))
    return JobForecast(job.model, job.imgsz, job.epochs, fits, baseline, plan or failed, reason, tuning), tuple(
        ledger.trials
    )
