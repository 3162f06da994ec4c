"""One point of the search space, and how it reads as Ultralytics arguments."""

from dataclasses import dataclass
from typing import Any, Literal

from yolotune.domain.job import Job

Cache = Literal["none", "ram", "disk"]
Amp = Literal["off", "fp16", "bf16"]
Allocator = Literal["default", "glibc", "expandable"]
CORE = ("workers", "batch", "cache", "amp", "ranks")


@dataclass(frozen=True)
class Settings:
    """`None` leaves a choice to Ultralytics. Workers and threads are per rank; batch is global."""

    workers: int = 0
    batch: int = 16
    cache: Cache = "none"
    amp: Amp = "off"
    ranks: int = 1
    device: str = "cpu"
    threads: int | None = None
    channels_last: bool | None = None
    allocator: Allocator = "default"
    pin: bool = False
    staged: bool = False
    prefetch: int | None = None
    val_workers: int | None = None
    val_batch: int | None = None
    compile: bool = False
    cudnn_benchmark: bool = False
    tf32: bool = False
    deterministic: bool = True

    @property
    def kind(self) -> str:
        return self.device if self.device in {"cpu", "mps"} else "cuda"

    @property
    def devices(self) -> str:
        """The `device=` value: on CUDA, one GPU for each rank."""
        return ",".join(self.device.split(",")[: self.ranks])

    @property
    def rank_batch(self) -> int:
        return max(1, self.batch // self.ranks)

    def but(self, **changes: Any) -> "Settings":
        """`dataclasses.replace` at a tenth of its cost: a search makes some hundred thousand of these."""
        changed = object.__new__(Settings)
        changed.__dict__.update(self.__dict__, **changes)
        return changed

    def val_pool(self, task: str) -> tuple[int, int]:
        """Validation's workers and batch for each rank. Ultralytics doubles both, with two exceptions."""
        workers = self.workers * (1 if task == "classify" else 2)
        batch = self.rank_batch * (1 if task == "obb" else 2)
        return (workers if self.val_workers is None else self.val_workers), self.val_batch or batch

    def differences(self, other: "Settings") -> dict[str, Any]:
        """Our values, where they are not the other's."""
        return {name: value for name, value in vars(self).items() if value != getattr(other, name)}

    def extras(self) -> str:
        """The knobs beyond the core five that are not at their defaults."""
        changed = {k: v for k, v in self.differences(Settings()).items() if k not in (*CORE, "device")}
        return " ".join(name if value is True else f"{name}={value}" for name, value in changed.items())

    def __str__(self) -> str:
        return " ".join([*(f"{name}={getattr(self, name)}" for name in CORE), self.extras()]).strip()


def ultralytics_args(job: Job, settings: Settings) -> dict[str, Any]:
    """The job under these settings, in keys that plain Ultralytics accepts."""
    args = {"model": job.model, "task": job.task, **({"data": job.data} if job.data else {})}
    return args | {"imgsz": job.imgsz, "epochs": job.epochs, **job.args} | knob_args(settings, job)


def knob_args(settings: Settings, job: Job | None = None) -> dict[str, Any]:
    """The knobs that Ultralytics has keys for. A job's own `compile` mode and AutoBatch are left as they are."""
    cuda, job = settings.kind == "cuda", job or Job("")
    args: dict[str, Any] = {
        "device": settings.devices,
        "workers": settings.workers,
        "batch": settings.batch if settings.batch > 0 else job.arg("batch"),
        "cache": False if settings.cache == "none" else settings.cache,
        "amp": cuda and {"off": False, "fp16": True, "bf16": "bf16"}[settings.amp],
    }
    if settings.compile != bool(job.arg("compile")):
        args["compile"] = settings.compile
    if settings.deterministic != job.arg("deterministic"):
        args["deterministic"] = settings.deterministic
    if cuda and settings.channels_last is not None:
        args["channels_last"] = settings.channels_last
    return args
