"""What an image costs to read and decode, by arithmetic. A timing of a few files would differ from run to run."""

from dataclasses import replace

from yolotune.domain.job import Context

# Fitted to JPEGs of 0.3 and of 12 megapixels on one core.
_PIXEL_SECONDS, _BYTE_SECONDS = 3.5e-9, 1e-8
# Seconds to reach a file, and bytes a second, by the kind of storage. They are guesses.
_LOCAL, _SLOW = (
    (2e-4, 1e9),
    {"spinning": (8e-3, 1.5e8), "network": (5e-3, 1e8), "fuse": (3e-2, 5e7), "cloud": (3e-2, 5e7)},
)


def by_arithmetic(context: Context) -> Context:
    if not (data := context.dataset):
        return context
    latency, speed = _SLOW.get(context.storage.kind, _LOCAL)
    decoding = _PIXEL_SECONDS * data.mean_pixels * data.channels / 3 + _BYTE_SECONDS * data.mean_file_bytes
    reading = latency + data.mean_file_bytes / speed
    return replace(context, dataset=replace(data, read_seconds=reading, decode_seconds=decoding))
