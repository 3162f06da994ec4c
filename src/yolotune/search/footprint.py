"""How much RAM, shared memory, GPU memory and disk the full job needs, by arithmetic and from trials."""

from collections.abc import Sequence
from statistics import linear_regression

from yolotune.domain.job import Context, buffer_length
from yolotune.domain.result import Footprint
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Status, Trial
from yolotune.domain.units import MIB, size, whole_gib
from yolotune.search import trainer

CUDA_CONTEXT = 400 * MIB
_PROCESS = {"cpu": 750 * MIB, "mps": 750 * MIB, "cuda": 2000 * MIB}
_FORKED_WORKER, _SPAWNED_WORKER = 60 * MIB, 450 * MIB
_TASK_SHARE = {"classify": 0.3, "segment": 1.25}


def _image_bytes(context: Context) -> float:
    """One image as the loader holds it: resized, except for classification."""
    data, job = context.data, context.job
    return data.channels * (
        data.mean_pixels if job.task == "classify" else job.imgsz**2 * (data.fill if job.sizing.side == "long" else 1)
    )


def _pixels(context: Context, settings: Settings) -> float:
    return context.data.mean_pixels * (context.staged_share if settings.staged else 1)


def assignment_bytes(context: Context) -> float:
    """For one image of a batch that holds the densest one: the loss matches each of its labels with every anchor."""
    anchors = context.job.imgsz**2 / 48
    return 0 if context.job.task == "classify" else 48 * anchors * 2 * context.data.max_labels


def _activations(context: Context, settings: Settings) -> float:
    """For one image: about 380 bytes a pixel for YOLO11n in half precision, growing more slowly than the weights."""
    job = context.job
    per_pixel = (
        380 * (context.parameters / 2.6e6) ** 0.6 * _TASK_SHARE.get(job.task, 1) * (1.8 if settings.amp == "off" else 1)
    )
    extra_bands = 4 * max(0, context.data.channels - 3)
    return float((per_pixel + extra_bands) * job.imgsz**2 + assignment_bytes(context))


def _model(context: Context, settings: Settings) -> float:
    """Weights, gradients, optimizer state and EMA, with the activations of one rank's batch."""
    return 20 * context.parameters + settings.rank_batch * _activations(context, settings)


def cache_bytes(context: Context, settings: Settings) -> float:
    """One rank's RAM cache."""
    staged = context.staged_share if settings.staged and context.job.task == "classify" else 1
    return context.data.images * _image_bytes(context) * staged


def staged_bytes(context: Context) -> float:
    share = context.staged_share
    return context.data.images * (
        context.data.mean_file_bytes
        if share == 1
        else 0.8 * context.data.channels / 3 * share * context.data.mean_pixels
    )


def npy_bytes(context: Context, settings: Settings) -> float:
    return context.data.images * context.data.channels * _pixels(context, settings)


def bytes_read(context: Context, settings: Settings) -> float:
    """What each epoch reads, and so what the page cache would have to hold."""
    if settings.cache != "none":
        return npy_bytes(context, settings) if settings.cache == "disk" else 0
    return staged_bytes(context) if settings.staged else context.data.images * context.data.mean_file_bytes


def shm_bytes(context: Context, settings: Settings) -> float:
    """Every batch that both pools have prefetched, and the one in use from each."""
    job = context.job
    val_workers = trainer.val_workers(context, settings)
    val_batch = min(settings.val_pool(job.task)[1], context.data.val_images)
    classify = job.task == "classify"
    per_pixel = 12 if classify else context.data.channels + 0.3 * (job.task == "segment")
    # Releases without channels_last also prefetch four batches for validation, where later ones take two.
    val_depth = settings.prefetch or (2 if "channels_last" in context.software.features and not classify else 4)
    train = settings.workers and ((settings.prefetch or 4) * settings.workers + 1) * settings.rank_batch * job.imgsz**2
    val = val_workers and (val_depth * val_workers + 1) * val_batch * (job.imgsz + 32) ** 2
    return 1.1 * per_pixel * (train + val) * settings.ranks


def shm_advice(context: Context, settings: Settings) -> str:
    need = shm_bytes(context, settings)
    return f"Give /dev/shm {size(need)} or more (docker run --shm-size={whole_gib(need / 0.85)}g)"


def _processes(context: Context, settings: Settings) -> float:
    """The part that a burst shows in full."""
    workers = settings.workers + trainer.val_workers(context, settings)
    worker = _FORKED_WORKER if context.machine.system == "Linux" else _SPAWNED_WORKER
    decoding = 0 if settings.cache == "ram" else 2 * context.data.channels * _pixels(context, settings)
    model = 0 if settings.kind == "cuda" else _model(context, settings)
    return settings.ranks * (_PROCESS[settings.kind] + model + workers * (worker + decoding))


def _data(context: Context, settings: Settings) -> float:
    """The part that grows with the dataset, which a burst on a sample cannot show."""
    data, loaders = context.data, max(1, settings.workers)
    per_label = 400 if context.job.task in {"segment", "obb"} else 24
    labels = data.images * (1200 + per_label * data.mean_labels) * (1 + settings.workers)
    if settings.cache == "ram":  # it is built from a list, which is then copied into one block
        images = cache_bytes(context, settings) * (1 if context.machine.system == "Linux" else 1 + settings.workers)
    else:
        buffered = 0 if context.job.task == "classify" else buffer_length(data.train_images, settings.rank_batch)
        images = loaders * buffered * _image_bytes(context)
    return settings.ranks * (labels + images)


def _gpu(context: Context, settings: Settings, trials: Sequence[Trial]) -> float:
    """A line through the peaks seen at each batch. With one batch seen, arithmetic supplies the slope."""
    peaks: dict[int, Trial] = {}
    measured = [t for t in trials if t.peak_gpu_bytes and t.requested.kind == settings.kind]
    alike = [t for t in measured if (t.requested.amp == "off") == (settings.amp == "off")]
    for trial in sorted(alike or measured, key=lambda t: t.peak_gpu_bytes or 0):
        peaks[trial.requested.rank_batch] = trial
    if not peaks:
        return _model(context, settings) if settings.kind == "cuda" else 0
    nearest = min(peaks.values(), key=lambda t: abs(t.requested.rank_batch - settings.rank_batch))
    seen = float(nearest.peak_gpu_bytes or 0)
    if alike and len(peaks) > 1:
        slope = linear_regression(list(peaks), [float(t.peak_gpu_bytes or 0) for t in peaks.values()]).slope
        return seen + max(0.0, slope) * (settings.rank_batch - nearest.requested.rank_batch)
    return seen * _model(context, settings) / _model(context, nearest.requested)


def project(context: Context, settings: Settings, trials: Sequence[Trial] = ()) -> Footprint:
    measured = [trial for trial in trials if trial.ok]
    processes, gpu = _processes(context, settings), _gpu(context, settings, measured)
    if with_ram := [trial for trial in measured if trial.peak_ram_bytes]:
        nearest = min(with_ram, key=lambda t: (len(t.requested.differences(settings)), -(t.peak_ram_bytes or 0)))
        processes *= (nearest.peak_ram_bytes or 0) / _processes(context, nearest.requested)
    shm = shm_bytes(context, settings)
    if settings.kind == "cuda":
        gpu += CUDA_CONTEXT
    unified = any(card.unified for card in context.gpus(settings.devices))
    disk = npy_bytes(context, settings) * (settings.cache == "disk") + staged_bytes(context) * settings.staged
    return Footprint(int(processes + _data(context, settings) + shm + gpu * unified), int(shm), int(gpu), int(disk))


def limits(context: Context, settings: Settings) -> dict[Status, int | None]:
    """What is free of each resource, under the failure that its lack causes."""
    machine = context.machine
    cards = [gpu.total_bytes if gpu.free_bytes is None else gpu.free_bytes for gpu in context.gpus(settings.devices)]
    return {
        "gpu_oom": min((free for free in cards if free is not None), default=None),
        "shm": machine.shm.free_bytes,
        "host_oom": machine.memory.available_bytes,
        "disk_full": (context.staging if settings.staged else context.storage).free_bytes,
    }


def needs(footprint: Footprint) -> dict[Status, tuple[str, int]]:
    return {
        "gpu_oom": ("GPU memory", footprint.gpu_bytes),
        "shm": ("shared memory", footprint.shm_bytes),
        "host_oom": ("RAM", footprint.ram_bytes),
        "disk_full": ("disk", footprint.disk_bytes),
    }


def cache_declined(context: Context, settings: Settings) -> str | None:
    """Why Ultralytics would turn this cache off by itself."""
    if settings.cache == "disk" and not (settings.staged or context.storage.writable):
        return "the dataset's folder is read-only"
    need, free = 2 * cache_bytes(context, settings), context.machine.memory.host_available_bytes
    if settings.cache == "ram" and context.job.task != "classify" and need > free:
        return f"it wants {size(need)} free, twice the cache, and the host has {size(free)}"
    return None


def misfit(
    context: Context, settings: Settings, headroom: float, trials: Sequence[Trial] = ()
) -> tuple[Status, str] | None:
    """The failure that the full job would risk, and why."""
    if reason := cache_declined(context, settings):
        return "host_oom" if settings.cache == "ram" else "disk_full", f"Ultralytics would decline the cache: {reason}"
    free = limits(context, settings)
    for status, (name, need) in needs(project(context, settings, trials)).items():
        if (limit := free[status]) is not None and need > limit * (1 - headroom):
            return status, f"it needs about {size(need)} of {name}; {size(limit)} is free, less {headroom:.0%} headroom"
    return None
