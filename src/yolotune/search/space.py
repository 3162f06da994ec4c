"""The settings that a config, or a plan, may have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from yolotune.domain.errors import InputError
from yolotune.domain.job import Context
from yolotune.domain.options import Options
from yolotune.domain.placement import choose_device
from yolotune.domain.settings import Amp, Cache, Settings
from yolotune.search import footprint, knobs, trainer
from yolotune.search.knobs import BY_NAME, KNOBS, Knob

_FOLLOWERS = {"threads", "prefetch", "val_workers", "val_batch"}  # other knobs move these, but never off a list


def requested_cache(context: Context) -> Cache:
    word = str(context.job.arg("cache")).lower()
    return "ram" if word in {"true", "ram"} else "disk" if word == "disk" else "none"


def baseline_settings(context: Context) -> Settings:
    """What plain Ultralytics really runs for the job. A batch of -1 stands for whatever AutoBatch picks."""
    job = context.job
    device = choose_device(context.machine, job.device)
    gpus = context.gpus(device)
    amp = {"true": "fp16", "false": "off", "fp32": "off"}.get(word := str(job.arg("amp")).lower(), word)
    if not gpus or (amp == "fp16" and not all(gpu.fp16 for gpu in gpus)):
        amp = "off"
    settings = Settings(
        batch=-1 if job.arg("batch") < 1 and len(gpus) == 1 else trainer.job_batch(context),
        cache=requested_cache(context),
        amp=cast(Amp, amp),
        ranks=max(1, len(gpus)),
        device=device,
        compile=bool(job.arg("compile")),
        deterministic=job.arg("deterministic"),
    )
    cache = "none" if footprint.cache_declined(context, settings) else settings.cache
    return settings.but(cache=cache, workers=min(job.arg("workers"), trainer.stock_workers(context, settings)))


def usable_candidates(context: Context, options: Options) -> tuple[Options, list[str]]:
    """Drop, with a note, the listed values that this machine cannot run. If that leaves none, it is an error."""
    base, kept, notes = baseline_settings(context), dict(options.candidates), []
    most_ranks = {"cuda": base.ranks, "cpu": context.machine.cpu.usable, "mps": 1}[base.kind]
    possible = {"amp": BY_NAME["amp"].values(context, base, options), "ranks": range(1, most_ranks + 1)}
    for name, values in options.candidates.items():
        allowed = [v for v in values if v in possible.get(name, values)]
        if options.stock_only:
            allowed = [v for v in allowed if knobs.knob_is_stock(context, BY_NAME[name], base.but(**{name: v}))]
        if dropped := ",".join(str(v) for v in values if v not in allowed):
            cause = (
                f"--{name} {dropped} cannot run on the device {base.device}" + " with --stock-only" * options.stock_only
            )
            if not allowed:
                offered = ",".join(map(str, possible[name])) if name in possible else None
                raise InputError(
                    f"{cause}.", f"Choose among {offered}." if offered else f"Drop --{name} or --stock-only."
                )
            notes.append(f"{cause}, and was left out.")
        kept[name] = tuple(allowed)
    batches = kept.get("batch") or sorted({trainer.job_batch(context), *trainer.same_recipe_batches(context)})
    ranks = kept.get("ranks", (base.ranks,))
    if not any(batch % count == 0 for batch in batches for count in ranks):
        raise InputError(
            f"No batch of {', '.join(map(str, batches))} divides evenly among {ranks[0]} ranks.",
            f"Give a multiple, such as batch={16 * ranks[0]} nbs={16 * ranks[0]}.",
        )
    return replace(options, candidates=kept), notes


@dataclass(frozen=True)
class Space:
    context: Context
    options: Options
    stock: bool
    unsupported: tuple[str, ...] = ()

    def _applicable(self, knob: Knob, settings: Settings) -> bool:
        return not self._restricted(knob) or knobs.knob_is_stock(self.context, knob, settings)

    def _restricted(self, knob: Knob) -> bool:
        return self.stock or knob.name in self.unsupported

    def listed(self, name: str, settings: Settings) -> list[Any]:
        """The user's values for a knob, as far as this space can honour them."""
        values = self.options.candidates.get(name, ())
        return [v for v in values if self._applicable(BY_NAME[name], settings.but(**{name: v}))]

    def values(self, name: str, settings: Settings) -> list[Any]:
        knob = BY_NAME[name]
        offered = knob.values(self.context, settings, self.options)
        return self.listed(name, settings) or [v for v in offered if self._applicable(knob, settings.but(**{name: v}))]

    def allows(self, settings: Settings) -> bool:
        for name in self.options.candidates:
            if (listed := self.listed(name, settings)) and getattr(settings, name) not in listed:
                return False
        own = settings.batch in (*self.options.candidates.get("batch", ()), trainer.job_batch(self.context))
        free = own or self.options.large_batch or self.context.job.arg("batch") < 1
        if not free and settings.batch > trainer.job_effective_batch(self.context):
            return False
        return settings.batch % settings.ranks == 0 and all(
            self._applicable(k, settings) for k in KNOBS if self._restricted(k)
        )

    def move(self, settings: Settings, name: str, value: Any) -> Settings:
        """Change one knob, and bring along those that depend on it."""
        moved = settings.but(**{name: value})
        if name == "ranks":
            if moved.kind == "cpu" and not self.stock:
                moved = moved.but(threads=max(1, self.context.machine.cpu.usable_physical // value))
            even = [batch for batch in self.values("batch", moved) if batch % value == 0]
            if even and (moved.batch % value or moved.rank_batch < knobs.SMALLEST_BATCH):
                moved = moved.but(batch=next((b for b in even if b >= knobs.SMALLEST_BATCH * value), even[-1]))
        if moved.device != settings.device:
            moved = moved.but(amp="off", ranks=1, threads=None, channels_last=None, allocator="default", pin=False)
        if name in {"batch", "ranks"} and moved.val_batch:
            moved = moved.but(val_batch=moved.rank_batch)
        if not moved.workers:
            moved = moved.but(prefetch=None, val_workers=None)
        if moved.threads == self.context.machine.cpu.stock_threads and moved.ranks == 1:
            moved = moved.but(threads=None)
        for follower in self.options.candidates.keys() & _FOLLOWERS:
            if (listed := self.listed(follower, moved)) and getattr(moved, follower) not in listed:
                moved = moved.but(**{follower: listed[0]})
        if self.stock:
            moved = moved.but(workers=min(moved.workers, trainer.stock_workers(self.context, moved)))
        return moved

    def enter(self, settings: Settings) -> Settings:
        """The nearest settings that honour the user's lists."""
        for name in sorted(self.options.candidates, key=lambda name: name == "ranks"):
            if (listed := self.listed(name, settings)) and (now := getattr(settings, name)) not in listed:
                nearest = min(listed, key=lambda v: abs(v - now)) if isinstance(now, int) else listed[0]
                settings = self.move(settings, name, nearest)
        return self.move(settings, "ranks", settings.ranks) if settings.batch % settings.ranks else settings

    def neighbours(self, settings: Settings) -> Iterator[tuple[Knob, Settings]]:
        for knob in KNOBS:
            for value in self.values(knob.name, settings):
                if value != getattr(settings, knob.name) and self.allows(
                    moved := self.move(settings, knob.name, value)
                ):
                    shrinks = moved.rank_batch < min(settings.rank_batch, knobs.SMALLEST_BATCH)
                    if moved != settings and (not shrinks or knob.name in self.options.candidates):
                        yield knob, moved
