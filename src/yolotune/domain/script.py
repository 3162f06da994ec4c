"""A standalone training script, such as YOLOv5's `train.py`, and how it spells its settings."""

from dataclasses import dataclass, field

from yolotune.domain.settings import Settings


@dataclass(frozen=True)
class Script:
    path: str
    """As the user gave it. It and its flags are read from the folder in which yolotune was started."""
    checkout: str
    """The root of its repository, from which it reads a dataset's relative paths."""
    flags: tuple[str, ...] = ()
    """The user's own flags. Once its parser has been asked, they lack those that `spelling` has a setting for."""
    spelling: dict[str, str] = field(default_factory=dict)
    """Its flag for each of data, workers, batch, cache, device, imgsz and epochs that it has one for."""
    cache_is_a_switch: bool = False
    """Whether its cache flag takes no value, and so means RAM."""
    takes_ranks: bool = False
    """Whether it trains on several GPUs under `torch.distributed.run`."""
    gpu_names: tuple[str, ...] = ()
    """The entries of CUDA_VISIBLE_DEVICES. Its device flag overwrites that variable, so it must name one of them."""
    names_its_device: bool = False
    """Whether a command needs the device flag even for the first GPU."""

    def can_set(self, knob: str) -> bool:
        return self.takes_ranks if knob == "ranks" else knob in {"workers", "batch", "cache"} & self.spelling.keys()

    def flags_for(self, **values: object) -> list[str]:
        """Spell the values that it has a flag for. No cache is no flag: it would read `--cache none` as RAM."""
        words: list[str] = []
        for name, value in values.items():
            if name in self.spelling and (name, value) != ("cache", "none"):
                words += [self.spelling[name], *[str(value)] * (name != "cache" or not self.cache_is_a_switch)]
        return words

    def arguments(self, data: str, settings: Settings) -> list[str]:
        """Return all its arguments for a training on `data` with these settings."""
        device = settings.devices
        if settings.kind == "cuda" and self.gpu_names:
            device = ",".join(self.gpu_names[int(index)] for index in device.split(","))
        named = {"device": device} if self.names_its_device else {}
        chosen = self.flags_for(batch=settings.batch, workers=settings.workers, cache=settings.cache, **named)
        return [*self.flags_for(data=data), *self.flags, *chosen]

    def command(self, data: str, settings: Settings) -> tuple[str, ...]:
        launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={settings.ranks}"] * (settings.ranks > 1)
        return "python", *launcher, self.path, *self.arguments(data, settings)


FAILS_LATER = "The script fails"
"""The start of a sentence that says so. A note with one is repeated in the verdict."""
