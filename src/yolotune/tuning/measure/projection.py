"""Projects the times of the full job from what a trial's ranks report."""

import math
from dataclasses import replace

from yolotune import knobs
from yolotune.domain.job import Context
from yolotune.domain.protocol import TrialReport, Window
from yolotune.domain.trial import Costs, Request, Trial
from yolotune.knobs.costs import priors, rules
from yolotune.knobs.validation import validated_share

_VAL_SHAPES = 8  # the most shapes among validation's rectangular batches; a guess from COCO's aspect ratios


def of_all_ranks(reports: list[TrialReport]) -> TrialReport:
    """Merge the ranks' reports into one. The slowest rank sets the pace, and RAM adds up."""
    first, windows = reports[0], [report.training for report in reports if report.training]
    if len(reports) == 1:
        return first
    ram = [report.ram_bytes for report in reports if report.ram_bytes is not None]
    return replace(
        first,
        training=Window(
            images=sum(w.images for w in windows),
            steps=windows[0].steps,
            seconds=max(w.seconds for w in windows),
            wait=max(w.wait for w in windows),
            transfer=windows[0].transfer,
            cpu=sum(w.cpu for w in windows),
            load=sum(w.load for w in windows),
            augment=sum(w.augment for w in windows),
            span=windows[0].span,
            optimizer_seconds=max(w.optimizer_seconds for w in windows),
        ),
        validation=max((r.validation for r in reports if r.validation), key=lambda v: v.per_image, default=None),
        # Rank 0 builds its cache while the others wait, and then they build theirs.
        cache_per_image=first.cache_per_image + max(report.cache_per_image for report in reports[1:]),
        ram_bytes=sum(ram) if len(ram) == len(reports) else None,
        gpu_bytes=max((report.gpu_bytes for report in reports if report.gpu_bytes is not None), default=None),
    )


def _validation(context: Context, request: Request, report: TrialReport, new_shape: float) -> tuple[float, float]:
    """Return validation's seconds per epoch, and its one-time seconds. A job ends by validating a fused model."""
    settings, measured = request.settings, report.validation
    if not measured:
        return 0.0, 0.0
    images = context.data.val_images / (settings.ranks if measured.sharded else 1)
    each = measured.overhead + rules.validation_seconds(
        context, settings, images, measured.per_image, report.val_loading
    )
    batches = math.ceil(images / settings.val_pool(context.job.task)[1])
    shapes = min(batches, 2 if context.job.task == "classify" else _VAL_SHAPES)
    return each * validated_share(context, settings), each + 2 * shapes * new_shape


def projected(
    context: Context, request: Request, trial: Trial, report: TrialReport, staging: float, new_shape: float
) -> Trial:
    """Return the trial with its rates, and with its times projected to the full job.

    `staging` is the seconds to stage one image. `new_shape` is the device's extra time for a new batch shape.
    """
    data, window, gap = context.data, report.training, report.gap or 0.0
    assert window
    images, seconds = window.images, window.seconds
    wait = min(window.wait, 0.99 * seconds)
    val, validating_once = _validation(context, request, report, new_shape)
    workers = priors.worker_start_seconds(context, request.settings, in_parallel=not request.stock)
    preparing = (
        data.images * (report.cache_per_image + staging) + knobs.images(context, request.settings).filling_seconds
    )
    return replace(
        trial,
        effective=report.effective,
        images_per_second=images / seconds,
        wait_share=wait / seconds,
        costs=Costs(
            device=(seconds - wait) / images,
            transfer=window.transfer / images,
            trainer_cpu=window.cpu / images,
            load=window.load / images,
            augment=window.augment / images,
        ),
        steps=window.steps,
        optimizer_seconds=window.optimizer_seconds,
        val_seconds=val,
        gap_seconds=gap,
        epoch_seconds=data.train_images * seconds / images + val + gap,
        setup_seconds=report.startup + preparing + validating_once + workers,
        closed_augment_seconds=report.closed_augment_per_image,
        peak_ram_bytes=report.ram_bytes,
        peak_gpu_bytes=report.gpu_bytes,
    )
