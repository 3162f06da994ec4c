"""What a knob and an acceleration declare. The search, the cost model, the files and the reports know nothing else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from yolotune.domain.job import Context, Job
from yolotune.domain.options import Level, Options, admits
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Scope, Status
from yolotune.knobs.costs.images import Images

T = TypeVar("T")
Of = Callable[[Context, Settings], T]
Part = Literal["loader", "device", "validation"]
ANY_CAUSE: Status = "crash"  # in `relieves`: any failure that no knob names

# The relative size of one rounding step.
FP32, FP16, BF16 = 2.0**-23, 2.0**-10, 2.0**-7
# The middle one counts: rounding now and then changes which anchor a label gets, and a fault shows in most.
CHECKED_STEPS = 3

ROUNDED = "Sums are rounded differently, so the weights differ as they would on another machine."


@dataclass(frozen=True)
class Argument:
    """How a knob reads as the Ultralytics argument of the same name, and back."""

    write: Callable[[Settings, Job], Any]
    """None leaves the argument out."""
    read: Callable[[Any, Settings], Any] = lambda value, settings: value
    always: bool = True
    """False writes it only where it differs from the job's own, whose spelling may say more."""


@dataclass(frozen=True)
class Retreat:
    """A knob's value after a failure, and the values on offer."""

    context: Context
    cause: Status
    now: Any
    values: Sequence[Any]
    listed: bool
    """The user listed these values."""


def smaller(retreat: Retreat) -> list[Any]:
    """For a count. Too few file descriptors call for half of it at least."""
    now = retreat.now
    most = float("inf") if now is None else now // 2 if retreat.cause == "open_files" else now - 1
    return sorted((value for value in retreat.values if value is not None and value <= most), reverse=True)


@dataclass(frozen=True)
class Knob:
    """A setting whose best value depends on the machine. One that `Settings` has no field for defaults to None."""

    name: str
    part: Part
    """The part of an epoch that it speeds up."""
    scope: Scope
    """What must be rebuilt when it changes."""
    code: str
    """The `Applier` that applies it and reads it back, as `module:Class`."""
    values: Callable[[Context, Settings, Options], Sequence[Any]]
    """What to try here, beside the other knobs' present values."""
    level: Level = "settings"
    """The lowest `--allow` that lets it change."""
    asked_for: Callable[[Options], bool] = lambda options: False
    """Whether an option of its own lets it change, at any level."""
    kind: Any = Any
    """The type of its values, where `Settings` has no field that says so."""
    least: int | None = None

    # Plain Ultralytics
    argument: Argument | None = None
    stock: Of[bool] | None = None
    """Whether plain Ultralytics can apply the value. Without this, it can apply only the default."""

    # What it needs and conflicts with
    follows: Callable[[Context, Settings, str], Any] | None = None
    """Its value once the named knob has moved."""
    needs: Callable[[Settings], Mapping[str, Any]] = lambda settings: {}
    """The values that other knobs must take when this one has moved."""
    untimed: Callable[[Context, Settings], Any] | None = None
    """A value that needs no timing, because it only puts to work what stands still."""
    in_a_script: bool = True
    """False where the script's own code might not bear another value than the default."""
    per_device: bool = False
    """It goes back to its default on another device."""
    always_compared: Callable[[Settings], bool] = lambda settings: False
    """Every value gets a trial, because the verdict compares them."""

    # Cost
    speed: Of[float] = lambda context, settings: 1.0
    """A first guess at the relative speed of its part. Trials correct it."""
    loader_speed: Of[float] = lambda context, settings: 1.0
    """The same for the loader, from a knob of another part."""
    validation_speed: Of[float] = lambda context, settings: 1.0
    validated_share: Of[float] = lambda context, settings: 1.0
    """Of the epochs."""
    prior_spread: float = 0.01
    """How wrong that guess may be, as a standard deviation of log time."""
    setup_seconds: Of[float] = lambda context, settings: 0.0
    """What it adds to the start of the job, and of every burst."""
    device_bytes: Of[float] = lambda context, settings: 0.0
    """What it adds to one rank's memory on the training device."""
    hoards_ram: Callable[[Settings], bool] = lambda settings: False
    """It uses more RAM, by an amount that cannot be projected."""
    images: Callable[[Context, Settings, Images], Images] | None = None

    # Failures
    relieves: Mapping[Status, int] = field(default_factory=lambda: {ANY_CAUSE: 0})
    """The failures that a lighter value can cure. Lower numbers are tried first, as they cost less speed."""
    lighter: Callable[[Retreat], Sequence[Any]] | None = None
    """The values to step down to, nearest first. Without this, the default."""

    # What the user is told
    words: Callable[[Settings], str] | None = None
    """Its value in a few plain words, where `name=value` does not say it."""
    learning: Of[str | None] = lambda context, settings: None
    """A sentence on what a change to this value can do to what is learned."""
    note: Of[str | None] = lambda context, settings: None
    """Anything else that training with this value does."""
    rounding: Callable[[Settings], float] = lambda settings: FP32
    same_training: bool = True
    """False where it changes the batches or the arithmetic by design, so that `verify` cannot compare it."""

    @property
    def default(self) -> Any:
        return Settings().get(self.name)

    def may_change(self, options: Options) -> bool:
        return admits(options.allow, self.level) or self.asked_for(options)

    def in_words(self, settings: Settings) -> str:
        return self.words(settings) if self.words else f"{self.name}={settings.get(self.name)}"

    def is_stock(self, context: Context, settings: Settings) -> bool:
        return self.stock(context, settings) if self.stock else settings.get(self.name) == self.default

    def steps_down(self, retreat: Retreat) -> Sequence[Any]:
        if self.lighter:
            return self.lighter(retreat)
        return [self.default] if retreat.now != self.default and self.default in retreat.values else []


@dataclass(frozen=True)
class Acceleration:
    """A faster way to do the same training. It is checked against plain Ultralytics, and falls back to it."""

    name: str
    code: str
    """The `Accelerator` that does it, as `module:Class`."""
    level: Level = "rounding"
    """The lowest `--allow` that admits it. One with a `setting` goes by that knob's."""
    offered: Of[bool] = lambda context, settings: True
    """Whether a sweep should try it here."""
    setting: tuple[str, Any] | None = None
    """The knob and the value that ask for it, where it is searched by itself and not in the bundle."""
    needs: Mapping[str, Any] = field(default_factory=dict)
    """The values that other knobs must have beside it."""
    moves_work: bool = False
    """From the loader to the device, so the bundle is also offered without it."""
    speed: Of[float] = lambda context, settings: 1.1
    """A first guess, for the device in a training step."""
    validation_speed: Of[float] = lambda context, settings: 1.0
    images: Callable[[Context, Settings, Images], Images] | None = None
    """For one that changes what a loader does."""
    setup_seconds: Of[float] = lambda context, settings: 0.0
    device_bytes: Of[float] = lambda context, settings: 0.0
    learning: str | None = None
    note: Of[str | None] = lambda context, settings: None
    in_step: bool = True
    """False where it has no part in a training step, which then needs no copy to fall back on."""
    can_end_the_process: bool = False
    """Some of its failures cannot be undone, so after a crash the bundle is tried without it."""
    bypasses_autograd: bool = False
    """DDP never sees its gradients, so the ranks exchange them themselves, once for each optimizer step."""

    def is_on(self, settings: Settings) -> bool:
        if self.setting is None:
            return self.name in settings.accelerations
        return bool(settings.get(self.setting[0]) == self.setting[1])


def always(context: Context, settings: Settings) -> bool:
    return True


def on_cuda(context: Context, settings: Settings) -> bool:
    return settings.kind == "cuda"
