"""The types that declare a knob or an acceleration. The search, files and reports use only these declarations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from yolotune.domain.job import Context, Job
from yolotune.domain.options import Level, Options, admits
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Scope, Status
from yolotune.knobs.costs.images import ImageCosts

T = TypeVar("T")
Of = Callable[[Context, Settings], T]
Part = Literal["loader", "device", "validation"]
ANY_CAUSE: Status = "crash"  # as a key in `relieves`: any failure that no knob names

# The relative size of one rounding step.
FP32, FP16, BF16 = 2.0**-23, 2.0**-10, 2.0**-7
# The number of steps that a check compares. It takes their median, because rounding sometimes assigns a label to
# another anchor.
CHECKED_STEPS = 3

ROUNDED = "Sums are rounded differently, as on another machine."


@dataclass(frozen=True)
class Argument:
    """Converts between a knob and the Ultralytics argument of the same name."""

    write: Callable[[Settings, Job], Any]
    """Returns the argument's value, or None to leave the argument out."""
    read: Callable[[Any, Settings], Any] = lambda value, settings: value
    always: bool = True
    """If False, write it only if it differs from the job's own value, which may be more specific."""


@dataclass(frozen=True)
class FailureContext:
    """What a knob needs to choose a lighter value after a failure: the cause, its value now, and its options."""

    context: Context
    cause: Status
    now: Any
    values: Sequence[Any]
    listed: bool
    """Whether the user listed these values."""


def smaller(failure: FailureContext) -> list[Any]:
    """Return the smaller values of a count, largest first. If file descriptors ran out, at least halve it."""
    now = failure.now
    most = float("inf") if now is None else now // 2 if failure.cause == "open_files" else now - 1
    return sorted((value for value in failure.values if value is not None and value <= most), reverse=True)


@dataclass(frozen=True)
class Cost:
    """First estimates of the speed and memory of a knob's value or an acceleration. Trials correct them."""

    device: Of[float] = lambda context, settings: 1.0
    """The relative speed of a training step. The next two are the same for the loader and for validation."""
    loader: Of[float] = lambda context, settings: 1.0
    validation: Of[float] = lambda context, settings: 1.0
    spread: float = 0.01
    """The uncertainty of those speeds, as a standard deviation of log time."""
    setup_seconds: Of[float] = lambda context, settings: 0.0
    """The time that it adds to the start of the job, and of every trial."""
    device_bytes: Of[float] = lambda context, settings: 0.0
    """The memory that it adds on one rank's device."""
    images: Callable[[Context, Settings, ImageCosts], ImageCosts] | None = None
    """How it changes where the loader gets its images, or what the loader does with them."""


@dataclass(frozen=True)
class Knob:
    """A setting whose best value depends on the machine. If `Settings` has no field for it, its default is None."""

    name: str
    part: Part
    """The part of an epoch that it changes."""
    scope: Scope
    """What must be rebuilt when it changes."""
    code: str
    """The `Applier` that applies it and reads it back, as `module:Class`."""
    values: Callable[[Context, Settings, Options], Sequence[Any]]
    """Returns the values to try on this machine, given the other knobs' current values."""
    level: Level = "settings"
    """The lowest `--allow` that lets it change."""
    cost: Cost = Cost()
    least: int | None = None
    """The smallest value, for a knob that is a count."""

    untimed: Of[Any] | None = None
    """Returns the value to use without a trial: one that has won on this kind of hardware, whatever the job."""

    argument: Argument | None = None
    stock: Of[bool] | None = None
    """Whether plain Ultralytics can apply the value. If None, it can apply only the default."""
    follows: Callable[[Context, Settings, str], Any] | None = None
    """Returns this knob's new value after the named knob has changed."""
    per_device: bool = False
    """Whether it goes back to its default on another kind of device."""

    relieves: Mapping[Status, int] = field(default_factory=lambda: {ANY_CAUSE: 0})
    """The failures that a lighter value can fix, each with a priority. Lower ones cost less speed and go first."""
    lighter: Callable[[FailureContext], Sequence[Any]] | None = None
    """Returns the values to try after a failure, nearest first. If None: smaller counts, or else the default."""

    words: Callable[[Settings], str] | None = None
    """Describes its value in a few plain words, if `name=value` is not clear enough."""
    learning: Of[str | None] = lambda context, settings: None
    """Returns a sentence on how a change to this value can affect what the model learns."""
    note: Of[str | None] = lambda context, settings: None
    """Returns a sentence on any other effect of training with this value."""
    rounding: Callable[[Settings], float] | None = None
    """The relative size of its rounding errors, which `verify` allows for."""

    @property
    def default(self) -> Any:
        return Settings().get(self.name)

    @property
    def only_rounds(self) -> bool:
        """Whether it changes at most the rounding, so that `verify` can compare it with its default."""
        return self.level != "settings" or self.rounding is not None

    def may_change(self, options: Options) -> bool:
        return admits(options.allow, self.level) or options.asks_for(self.name)

    def in_words(self, settings: Settings) -> str:
        return self.words(settings) if self.words else f"{self.name}={settings.get(self.name)}"

    def is_stock(self, context: Context, settings: Settings) -> bool:
        return self.stock(context, settings) if self.stock else settings.get(self.name) == self.default

    def steps_down(self, failure: FailureContext) -> Sequence[Any]:
        if self.lighter or self.least is not None:
            return (self.lighter or smaller)(failure)
        return [self.default] if failure.now != self.default and self.default in failure.values else []


@dataclass(frozen=True)
class Acceleration:
    """A faster way to do the same training. It is checked against plain Ultralytics, and falls back to it."""

    name: str
    code: str
    """The `Accelerator` that implements it, as `module:Class`."""
    level: Level = "rounding"
    """The lowest `--allow` that permits it. If it has a `setting`, that knob's level applies instead."""
    offered: Of[bool] = lambda context, settings: True
    """Whether a sweep should try it here."""
    setting: tuple[str, Any] | None = None
    """The knob and value that turn it on, if it is searched separately and not in the bundle."""
    needs: Mapping[str, Any] = field(default_factory=dict)
    """The values that it requires of other knobs."""
    moves_work: bool = False
    """Whether it moves work from the loader to the device. The bundle is then also offered without it."""
    cost: Cost = Cost()
    learning: str | None = None
    note: Of[str | None] = lambda context, settings: None
    in_step: bool = True
    """Whether it is part of the training step, which then needs a copy of the state to fall back on."""
    can_end_the_process: bool = False
    """Whether some of its failures cannot be undone. After a crash, the bundle is then tried without it."""
    bypasses_autograd: bool = False
    """Whether DDP never sees its gradients. The ranks then exchange them directly, once per optimizer step."""

    def is_on(self, settings: Settings) -> bool:
        if self.setting is None:
            return self.name in settings.accelerations
        return bool(settings.get(self.setting[0]) == self.setting[1])


def always(context: Context, settings: Settings) -> bool:
    return True


def on_cuda(context: Context, settings: Settings) -> bool:
    return settings.kind == "cuda"
