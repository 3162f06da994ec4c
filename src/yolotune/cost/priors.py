"""Costs and gains before anything has been measured.

Every figure was fitted to the recorded grids (coco, photos and classify on two CPU cores, YOLO11n on an H200), and
a test holds it to them. Those for other models, other GPUs and MPS are guesses.
"""

from yolotune.cost import cards, rules
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.units import GIB

# Seconds for each pixel, for YOLO11n in fp32: on one CPU thread, and on an H200 that is kept full.
_CPU_STEP, _GPU_STEP = 9e-7, 2.665e-9
_AUGMENT = 3e-8
_CLASSIFY_AUGMENT, _CLASSIFY_CROP = 9e-8, 4.3e-9  # for each pixel of the result, and of the decoded image
_LAUNCH_SECONDS = 0.06  # what Python takes to hand a GPU one step, whatever the batch
_IMPORT_SECONDS = 4.0  # of torch and Ultralytics; a guess, which a sweep replaces with a measurement
_BYTES_PER_PIXEL = 380  # activations of YOLO11n, with its 2.6 million weights, in half precision
_FULL_PRECISION = 1.8  # times as many
_TASK_SHARE = {"classify": 0.3, "segment": 1.25}  # guesses
_GROWTH_WITH_WEIGHTS = 0.6  # as a power; a guess


def assignment_bytes(context: Context) -> float:
    """For one image of a batch that holds the densest one: the loss matches each of its labels with every anchor."""
    anchors = context.job.imgsz**2 / 48
    return 48 * anchors * 2 * context.data.max_labels if context.job.has_boxes else 0


def activation_bytes(context: Context, settings: Settings) -> float:
    """Of one training image on the device."""
    job = context.job
    per_pixel = _BYTES_PER_PIXEL * (context.parameters / 2.6e6) ** _GROWTH_WITH_WEIGHTS * _TASK_SHARE.get(job.task, 1)
    per_pixel *= _FULL_PRECISION if settings.amp == "off" else 1
    extra_bands = 4 * max(0, context.data.channels - 3)
    return float((per_pixel + extra_bands) * job.imgsz**2 + assignment_bytes(context))


def step_seconds(context: Context, settings: Settings) -> float:
    """One training image on the device, before any knob's effect."""
    per_pixel = _CPU_STEP
    if gpus := context.gpus(settings.devices):
        by_memory = (80 * GIB / min(80 * GIB, gpus[0].total_bytes or 16 * GIB)) ** 0.6  # all that an unknown card tells
        per_pixel = _GPU_STEP * (card.slowness if (card := cards.named(gpus[0].name)) else by_memory)
    weight = (context.parameters / 2.6e6) ** 0.8 * (0.4 if context.job.task == "classify" else 1)
    return float(per_pixel * context.job.imgsz**2 * weight)


def pool_start_seconds(context: Context, settings: Settings, workers: int, side_by_side: bool = True) -> float:
    """To start so many workers on every rank. Forked ones cost nothing, and torch spawns one after the other."""
    if not (context.spawns_workers and workers):
        return 0.0
    in_a_row = max(1 if side_by_side else workers, workers * settings.ranks / context.machine.cpu.usable)
    return in_a_row * (context.software.import_seconds or _IMPORT_SECONDS)


def worker_start_seconds(context: Context, settings: Settings, side_by_side: bool) -> float:
    """In a whole job: training's pool, again when mosaic closes, and validation's."""
    restarts = context.job.task != "classify" and 0 < context.job.arg("close_mosaic") < context.job.epochs
    pools = [*[settings.workers] * (1 + restarts), rules.val_workers(context, settings)]
    return sum(pool_start_seconds(context, settings, workers, side_by_side) for workers in pools)


def augment_seconds(context: Context, decoded_pixels: float) -> float:
    """Classification crops from the image as it was decoded. Other tasks resize it first, as part of loading."""
    if context.job.task == "classify":
        return _CLASSIFY_AUGMENT * context.job.imgsz**2 + _CLASSIFY_CROP * decoded_pixels
    return _AUGMENT * context.job.imgsz**2 * context.data.channels / 3


def amp_speed(context: Context, settings: Settings) -> float:
    return 1.0 if settings.amp == "off" else 1.5 if settings.kind == "cpu" else 1.35


def batch_speed(context: Context, settings: Settings, launching_share: float = 1.0) -> float:
    """A step has a fixed cost, which a large batch spreads. On a CPU a large batch also falls out of the caches."""
    if settings.kind == "cuda":  # Python and the GPU work side by side, and the slower one sets the pace
        launching = launching_share * _LAUNCH_SECONDS / settings.rank_batch
        computing = step_seconds(context, settings) / amp_speed(context, settings)
        return float(computing / (launching**3 + computing**3) ** (1 / 3))
    if settings.kind == "mps":
        return settings.rank_batch / (settings.rank_batch + 8)
    megapixels = settings.rank_batch * context.job.imgsz**2 / 1e6
    return float(megapixels / (megapixels + 0.04) / max(1.0, megapixels) ** 0.05)


def thread_speed(context: Context, settings: Settings) -> float:
    cpu, threads = context.machine.cpu, rules.threads_of(context, settings)
    useful = min(threads, cpu.usable_physical / settings.ranks)
    crowding = min(1.0, cpu.usable / (threads * settings.ranks))  # OpenMP threads spin while they wait for each other
    return float(useful**0.68 * crowding) if settings.kind == "cpu" else 1.0
