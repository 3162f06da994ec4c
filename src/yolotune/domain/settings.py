"""A value for every knob: one point in the search space."""

from dataclasses import dataclass
from typing import Any, Literal

Cache = Literal["none", "ram", "disk"]
Amp = Literal["off", "fp16", "bf16"]
Allocator = Literal["default", "glibc", "expandable"]
Scalar = bool | int | float | str
MAIN_KNOBS = ("workers", "batch", "cache", "amp")
"""The knobs that a sweep times one by one."""
CORE = (*MAIN_KNOBS, "ranks")


@dataclass(frozen=True)
class Settings:
    """A value for every knob. `None` lets Ultralytics choose. Workers and threads are per rank; batch is global."""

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
    accelerations: tuple[str, ...] = ()
    more: tuple[tuple[str, Scalar], ...] = ()
    """The (name, value) pairs of the knobs that have no field above and are not None."""

    @property
    def kind(self) -> str:
        return self.device[:3] if self.device[:3] in {"cpu", "mps", "xpu", "npu"} else "cuda"

    @property
    def devices(self) -> str:
        """The `device=` value: on CUDA, one GPU for each rank."""
        return ",".join(self.device.split(",")[: self.ranks])

    @property
    def rank_batch(self) -> int:
        return max(1, self.batch // self.ranks)

    def get(self, name: str) -> Any:
        values = self.__dict__
        return values[name] if name in values else dict(self.more).get(name)

    def as_dict(self) -> dict[str, Any]:
        values = self.__dict__ | dict(self.more)
        del values["more"]
        return values

    def but(self, **changes: Any) -> "Settings":
        """Return a changed copy, at a tenth of the cost of `dataclasses.replace`. A search makes 100,000 or more."""
        changed = object.__new__(Settings)
        if not changes.keys() <= self.__dict__.keys():
            changes = _in_fields(dict(self.more) | changes)
        changed.__dict__.update(self.__dict__, **changes)
        return changed

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Let pydantic read the flat form in files, where the knobs in `more` are listed with the others."""
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(
            lambda data: _in_fields(data) if isinstance(data, dict) else data, handler(source)
        )

    def val_pool(self, task: str) -> tuple[int, int]:
        """Return validation's workers and batch per rank. Ultralytics doubles both, except for some tasks."""
        workers = self.workers * (1 if task == "classify" else 2)
        batch = self.rank_batch * (1 if task in {"obb", "semantic", "depth"} else 2)
        return (workers if self.val_workers is None else self.val_workers), self.val_batch or batch

    def differences(self, other: "Settings") -> dict[str, Any]:
        """Return this object's values for the knobs that differ in `other`."""
        changed = {name: value for name, value in vars(self).items() if value != getattr(other, name)}
        if changed.pop("more", None) is not None:
            changed |= {name: self.get(name) for name, _ in sorted({*self.more} ^ {*other.more}, key=str)}
        return changed

    def extras(self) -> str:
        """Describe the knobs outside `CORE` that are not at their defaults."""
        changed = {k: v for k, v in self.differences(Settings()).items() if k not in (*CORE, "device")}
        shown = {name: ",".join(value) if isinstance(value, tuple) else value for name, value in changed.items()}
        return " ".join(name if value is True else f"{name}={value}" for name, value in shown.items())

    def __str__(self) -> str:
        return " ".join([*(f"{name}={getattr(self, name)}" for name in CORE), self.extras()]).strip()


def _in_fields(values: dict[str, Any]) -> dict[str, Any]:
    fields = Settings.__dataclass_fields__
    more = {name: value for name, value in values.items() if name not in fields and value is not None}
    return {"more": tuple(sorted(more.items()))} | {name: value for name, value in values.items() if name in fields}
