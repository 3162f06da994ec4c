"""Declares the accelerations. They wrap a training step in this order, with the first outermost.

Their speeds and sizes are estimates. `loss`, `optimizer` and `augment` also run on a CPU, but gain nothing there.
"""

import math
from dataclasses import replace

from yolotune.domain.job import DENSE_TASKS, Context
from yolotune.domain.settings import Settings
from yolotune.domain.units import size
from yolotune.knobs.batch import batch_speed
from yolotune.knobs.costs import priors
from yolotune.knobs.costs.images import ImageCosts, held_bytes, pack_room, source_image_costs
from yolotune.knobs.declaration import ROUNDED, Acceleration, Cost, on_cuda

_CODE = "yolotune.training.accelerations"
_LAUNCHING_LEFT = 0.15  # the share of Python's time for a step that remains when a graph replays it
_GRAPH_OVERHEAD = 0.15  # of the activations: inputs, outputs and the loss. From `benchmarks/simulated_gpu.py`.
_GRADIENT_BYTES = 4  # per weight: a permanent gradient, in addition to the one that a backward pass computes
_AUGMENTING_LEFT = 0.3  # the share of augmentation that stays in the worker (the labels); from `benchmarks/loading.py`
_WITH_POLYGONS, _WITH_CLASSES = 0.85, 0.7  # the same for `polygons` and `classification`; `benchmarks/samples.py`
MANY_IMAGES = 1000  # for fewer, Ultralytics' own scan takes under a second, and its lists a few megabytes
_MUSGD_STEPS = 10_000  # `optimizer=auto` takes MuSGD for a job with more steps
_COPY_BYTES_PER_SECOND = 4e9  # from the page cache; a guess
# The cost of augmenting on the GPU, estimated from the bytes that the operators move.
_RENDERING = 0.15  # as a share of a step of YOLO11n, which has 2.6 million weights
_RENDERING_BYTES = 8  # for each pixel: its sources. Rendering itself uses the activations' memory.


def _graph_speed(context: Context, settings: Settings) -> float:
    replays = on_cuda(context, settings) and not settings.compile
    return batch_speed(context, settings, _LAUNCHING_LEFT) / batch_speed(context, settings) if replays else 1


def _has_boxes(context: Context, settings: Settings) -> bool:
    return context.job.has_boxes


def _trains_with_musgd(context: Context, settings: Settings) -> bool:
    job = context.job
    steps = job.epochs * math.ceil(context.data.train_images / max(settings.batch, job.arg("nbs")))
    chosen = {"musgd": True, "auto": steps > _MUSGD_STEPS}.get(str(job.arg("optimizer")).lower(), False)
    return chosen and "musgd" in context.software.features


def _cached_share(context: Context, files: ImageCosts) -> float:
    wanted, ram = context.data.images * held_bytes(context, files), context.machine.memory.available_bytes
    return min(1.0, pack_room(context.image_cache_bytes, wanted, files.epoch_bytes, ram) / wanted)


def _decoded_once(context: Context, settings: Settings, files: ImageCosts) -> ImageCosts:
    share, held = _cached_share(context, files), held_bytes(context, files)
    filling = share * context.data.images * files.load_seconds / context.machine.cpu.usable
    return replace(
        files,
        read_seconds=(1 - share) * files.read_seconds,
        decode_seconds=(1 - share) * files.decode_seconds + share * held / _COPY_BYTES_PER_SECOND,
        storage_wait_seconds=(1 - share) * files.storage_wait_seconds,
        epoch_bytes=(1 - share) * files.epoch_bytes,
        setup_seconds=files.setup_seconds + filling,
        filling_seconds=filling,
        cached_share=share,
    )


def _can_cache(context: Context, settings: Settings) -> bool:
    if context.job.task == "classify":  # its images are kept whole, which pays only if most of them fit and come again
        fits = _cached_share(context, source_image_costs(context)) > 0.5
        return fits and context.job.epochs > 1 and "reads_by_a_method" in context.software.features
    return context.image_cache_bytes > 0 and not context.data.has_npy_files


def _augments_for(share: float) -> Cost:
    return Cost(images=lambda c, s, images: replace(images, augmenting=share * images.augmenting))


def _cache_note(context: Context, settings: Settings) -> str:
    most = min(context.image_cache_bytes, context.data.images * held_bytes(context, source_image_costs(context)))
    return f"The plan keeps up to {size(most)} of decoded images on disk: see `yolotune cache`."


# Used on a GPU too: with Ultralytics' own `amp=bf16`, the loss would round each box's edges by whole pixels.
BF16 = Acceleration("bf16", f"{_CODE}.bf16:Bf16", setting=("amp", "bf16"))

CHANNELS_LAST = Acceleration("channels_last", f"{_CODE}.channels_last:ChannelsLast", setting=("channels_last", True))

GRAPH = Acceleration(
    "graph",
    f"{_CODE}.graph:Graph",
    offered=lambda c, s: on_cuda(c, s) and not s.compile,
    cost=Cost(
        device=_graph_speed,
        device_bytes=lambda c, s: (
            _GRAPH_OVERHEAD * s.rank_batch * priors.activation_bytes(c, s) + _GRADIENT_BYTES * c.parameters
        ),
    ),
    learning=ROUNDED,
    needs={"compile": False},
    can_end_the_process=True,
    bypasses_autograd=True,
)
LOSS = Acceleration(
    "loss",
    f"{_CODE}.loss:Loss",
    offered=lambda c, s: on_cuda(c, s) and c.job.task not in DENSE_TASKS,
    cost=Cost(device=lambda c, s: 1.03),
    learning=ROUNDED,
)
MUON = Acceleration(
    "muon",
    f"{_CODE}.muon:Muon",
    offered=lambda c, s: s.kind == "cpu" and not c.machine.cpu.bf16 and _trains_with_musgd(c, s),
    learning=ROUNDED,
    in_step=False,
)
OPTIMIZER = Acceleration(
    "optimizer",
    f"{_CODE}.optimizer:Optimizer",
    offered=on_cuda,
    cost=Cost(device=lambda c, s: 1.02),
    learning=ROUNDED,
)


AUGMENT = Acceleration(
    "augment",
    f"{_CODE}.augment:Augment",
    offered=lambda c, s: on_cuda(c, s) and _has_boxes(c, s) and "separate_pixels" in c.software.features,
    moves_work=True,
    cost=Cost(
        device=lambda c, s: 1 / (1 + _RENDERING * (2.6e6 / c.parameters) ** 0.8),
        images=lambda c, s, images: replace(images, augmenting=_AUGMENTING_LEFT * images.augmenting),
        device_bytes=lambda c, s: _RENDERING_BYTES * s.rank_batch * c.job.imgsz**2,
    ),
    learning="With augment, a few pixel values differ from OpenCV's by a level; labels and random draws are the same.",
)
IMAGE_CACHE = Acceleration(
    "image_cache",
    f"{_CODE}.image_cache:ImageCache",
    level="nothing",
    offered=_can_cache,
    needs={"cache": "none"},
    cost=Cost(images=_decoded_once),
    note=_cache_note,
    in_step=False,
)
POLYGONS = Acceleration(
    "polygons",
    f"{_CODE}.polygons:Polygons",
    level="nothing",
    offered=lambda c, s: c.data.has_polygons and _has_boxes(c, s),
    cost=_augments_for(_WITH_POLYGONS),
    in_step=False,
)
CLASSIFICATION = Acceleration(
    "classification",
    f"{_CODE}.classification:Classification",
    level="nothing",
    offered=lambda c, s: c.job.task == "classify" and "reads_by_a_method" in c.software.features,
    cost=_augments_for(_WITH_CLASSES),
    in_step=False,
)
SCAN = Acceleration(
    "scan",
    f"{_CODE}.scan:Scan",
    level="nothing",
    offered=lambda c, s: c.data.train_images >= MANY_IMAGES and c.job.task not in DENSE_TASKS,
    in_step=False,
)
LABELS = Acceleration(
    "labels",
    f"{_CODE}.labels:Labels",
    level="nothing",
    offered=lambda c, s: c.data.train_images >= 10 * MANY_IMAGES and s.workers > 0 and c.job.task not in DENSE_TASKS,
    in_step=False,
)
FOLDING = Acceleration(
    "folding",
    f"{_CODE}.folding:Folding",
    offered=lambda c, s: s.kind == "cpu" and not s.compile,
    cost=Cost(validation=lambda c, s: 1.05),  # `benchmarks/folding.py`
    learning=ROUNDED,
    in_step=False,
)
VALIDATION = Acceleration(
    "validation",
    f"{_CODE}.validation:Validation",
    level="nothing",
    offered=_has_boxes,
    cost=Cost(
        validation=lambda c, s: 1.5 if on_cuda(c, s) else 1.1,  # guesses
        images=lambda c, s, images: images,  # it caches only validation images, which the rate model ignores
    ),
    in_step=False,
)
CHECKPOINT = Acceleration(
    "checkpoint",
    f"{_CODE}.checkpoint:Checkpoint",
    level="nothing",
    in_step=False,
)
