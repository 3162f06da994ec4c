"""Settings from arithmetic alone, by the footprint and rate models that a sweep starts from."""

import math
from dataclasses import replace

from yolotune import knobs
from yolotune.cost import footprint, priors, rules
from yolotune.cost.rates import Rates, load_seconds
from yolotune.domain.errors import YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.result import Recommendation
from yolotune.domain.settings import Settings
from yolotune.domain.trial import REMEDIES, Costs, Status
from yolotune.domain.units import size
from yolotune.search.moves import predicted_best, step_down, with_workers
from yolotune.search.space import Space, baseline_settings


def estimated_rates(context: Context, settings: Settings) -> Rates:
    device = priors.step_seconds(context, settings) / knobs.speed(context, settings)
    augment = priors.augment_seconds(context) + load_seconds(context, settings) * (context.job.task == "classify")
    busy = device * rules.threads_of(context, settings) * settings.ranks + (0 if settings.workers else augment)
    return Rates(context, settings, Costs(device, 0.0, busy, 0.0, augment))


def starting_settings(context: Context) -> Settings:
    settings = baseline_settings(context)
    return replace(settings, batch=rules.job_batch(context)) if settings.batch < 1 else settings


def _workers_reason(context: Context, settings: Settings, rates: Rates) -> str:
    if settings.kind != "cuda":
        return f"Plain Ultralytics ignores workers on {settings.kind}. A sweep's plan can use them."
    needed = math.ceil(rates.loader(settings) / rates.device(settings) / settings.ranks)
    return (
        f"One worker loads about {1 / rates.loader(settings):.0f} images/s and the device takes about "
        f"{1 / rates.device(settings):.0f}, which calls for {needed} a rank. "
        f"There are {context.machine.cpu.usable} cores, "
        f"and these need {size(footprint.shm_bytes(context, settings))} of shared memory."
    )


def _cache_reason(context: Context, settings: Settings, headroom: float) -> str:
    cached = replace(settings, cache="ram")
    need = size(knobs.images(context, cached).ram_bytes * settings.ranks)
    if context.dataset is None:
        return "Without a dataset there is no telling whether a cache fits."
    if settings.cache != "none":
        return (
            f"Decoding would slow training, and the cache ({need} in RAM) fits."
            if settings.cache == "ram"
            else "As you set it."
        )
    if against := footprint.misfit(context, cached, headroom):
        return f"A RAM cache ({need}) does not fit: {against[1]}. `yolotune stage` may help instead."
    return f"A RAM cache ({need}) would gain little: decoding is not what limits this job."


def _reasons(context: Context, settings: Settings, rates: Rates, headroom: float) -> dict[str, str]:
    needs = footprint.project(context, settings)
    memory = f"{size(needs.gpu_bytes)} of GPU memory" if settings.kind == "cuda" else f"{size(needs.ram_bytes)} of RAM"
    amp = "Half precision is faster on this GPU and halves its activations."
    if settings.amp == "off":
        amp = f"Plain Ultralytics has no AMP on {settings.kind}."
        if settings.kind == "cuda":
            amp = "fp16 gives NaN losses on this card, or you turned it off."
    return {
        "workers": _workers_reason(context, settings, rates),
        "batch": (
            f"It needs about {memory}, "
            f"and gives an effective batch of {rules.effective_batch(context, settings.batch)}."
        ),
        "cache": _cache_reason(context, settings, headroom),
        "amp": amp,
    }


def recommendation(context: Context) -> Recommendation:
    start, headroom, asked = starting_settings(context), Options.headroom, context
    context = context.for_epochs_of(estimated_rates(context, start).epoch_seconds(start))
    # An estimate is no ground for writing .npy files into a dataset, or for undoing the user's own amp=.
    caches = dict.fromkeys(("none", *["ram"] * bool(context.dataset), start.cache))
    lists = {"cache": tuple(caches), "ranks": (start.ranks,)} | (
        {"amp": (start.amp,)} if "amp" in context.job.args else {}
    )
    space, rates = Space(context, Options(candidates=lists), stock=True), estimated_rates(context, start)

    def obstacle(settings: Settings) -> tuple[Status, str] | None:
        return footprint.misfit(context, settings, headroom)

    if not (fitting := step_down(space, space.enter(start), obstacle)):
        status, why = obstacle(start) or ("crash", "the batch does not divide among the GPUs")
        raise YolotuneError(
            f"By estimate, no settings fit this machine: {why}.", f"{REMEDIES[status]} A sweep would tell for sure."
        )
    fitting = with_workers(space, fitting, rates, obstacle)
    settings = predicted_best(space, fitting, rates, obstacle, lambda s: math.log(rates.job_seconds(s)))
    reasons = _reasons(context, settings, rates, headroom)
    return Recommendation(
        **vars(asked), settings=settings, reasons=reasons, footprint=footprint.project(context, settings)
    )
