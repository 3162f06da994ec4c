"""What an image costs before anything has been measured. A test holds these figures to the recorded trials."""

from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.domain.units import GIB

# Seconds for each pixel, for YOLO11n in fp32: on one CPU thread, and on a 16 GiB GPU that is kept full.
_CPU_STEP, _GPU_STEP = 9e-7, 7e-9
_AUGMENT = 3e-8
LAUNCH_SECONDS = 0.06
"""What Python takes to hand a GPU one step, whatever the batch."""


def step_seconds(context: Context, settings: Settings) -> float:
    """One training image on the device, before any knob's effect."""
    per_pixel = _CPU_STEP
    if gpus := context.gpus(settings.devices):  # memory is the only sign of a card's class that every driver gives
        per_pixel = _GPU_STEP * (16 * GIB / min(80 * GIB, gpus[0].total_bytes or 16 * GIB)) ** 0.6
    weight = (context.parameters / 2.6e6) ** 0.8 * (0.4 if context.job.task == "classify" else 1)
    return float(per_pixel * context.job.imgsz**2 * weight)


def augment_seconds(context: Context) -> float:
    return _AUGMENT * context.job.imgsz**2
