"""Provides `measure` by running real bursts."""

import dataclasses
import errno
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune import knobs, storage
from yolotune.cost import footprint
from yolotune.dataset.sample import Sample
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.machine import Machine
from yolotune.domain.options import Options
from yolotune.domain.placement import rank_cores
from yolotune.domain.protocol import BurstReport, BurstSpec
from yolotune.domain.settings import Settings
from yolotune.domain.trial import REMEDIES, Check, Costs, Request, Status, Trial
from yolotune.inputs import paths
from yolotune.measure.children import Children
from yolotune.measure.views import Views
from yolotune.measure.watchdog import watch
from yolotune.probe import nvml
from yolotune.probe.telemetry import Sampler

_SLOW_START = 8  # a knob's set-up may take this many times its estimate before the burst counts as hung


class ChildTaskFailed(YolotuneError):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(
            f"A helper process failed: {message}", f"{REMEDIES[status]} `yolotune doctor` checks the install."
        )
        self.status = status


def child_task(children: Children, machine: Machine, action: str, payload: Any, limit: float = 900) -> Any:
    """The result of a piece of work that is not a burst."""
    child = children.start(action, payload)
    watched = watch(child, machine, limit, stall=900, tick=lambda: None)
    state = child.states[0]
    if "fix" in state:
        raise InputError(state["error"], state["fix"])
    if watched.status != "ok":
        raise ChildTaskFailed(watched.status, watched.message)
    return state["result"]


def _alterations(requested: Settings, effective: Settings) -> str:
    changed = {k: v for k, v in effective.differences(requested).items() if requested.get(k) is not None}
    return ", ".join(f"{name}={requested.get(name)} ran as {value}" for name, value in changed.items())


class Supervisor:
    def __init__(
        self,
        context: Context,
        sample: Sample,
        model: str,
        options: Options,
        children: Children,
        scratch: Path,
        logs: Path,
        tick: Callable[[], None] = lambda: None,
        other_weights: dict[str, str] | None = None,
    ) -> None:
        self._context, self._options, self._children, self._logs, self._tick = context, options, children, logs, tick
        args = paths.for_another_folder(context.job.args | (other_weights or {}))
        self._job = dataclasses.replace(context.job, model=model, args=args)
        self._views = Views(context, sample, scratch, self._stage)

    def _stage(self, data: str, out: Path) -> tuple[str, float]:
        job, machine = (
            dataclasses.replace(self._job, data=data, args={"scale": self._job.arg("scale")}),
            self._context.machine,
        )
        staged = child_task(
            self._children, machine, "stage", {"job": job, "out": str(out), "threads": machine.cpu.usable}
        )
        return staged["data"], staged["seconds"] / max(1, staged["images"])

    def _spec(self, request: Request) -> BurstSpec:
        context, settings = self._context, request.settings
        gpus = context.gpus(settings.devices)
        # Beside another job, our share stops short of what is free, so that theirs can still grow.
        shares = [g.free_bytes * (1 - self._options.headroom * bool(g.other_processes)) for g in gpus if g.free_bytes]
        return BurstSpec(
            request=request,
            job=dataclasses.replace(self._job, data=self._views.data(request)),
            train_images=context.data.train_images,
            val_images=context.data.val_images,
            cold=knobs.images(context, settings).epoch_bytes > context.machine.memory.available_bytes,
            gpu_bytes=max(1, int(min(shares)) - footprint.CUDA_CONTEXT) if shares else None,
            cores=rank_cores(context.machine, settings),
            slow_start=bool(knobs.setup_seconds(context, settings)),
        )

    def _measured(self, trial: Trial, reports: list[BurstReport]) -> Trial:
        """The slowest rank sets the pace, and memory adds up over the ranks."""
        data, first = self._context.data, reports[0]
        images, seconds = sum(r.images for r in reports), max(r.seconds for r in reports)
        wait = min(max(r.wait for r in reports), 0.99 * seconds)
        val, gap = max(r.full_val_seconds for r in reports), first.gap
        # Rank 0 builds its cache while the others wait, and then they build theirs.
        caching = first.cache_per_image + max((r.cache_per_image for r in reports[1:]), default=0.0)
        one_off = caching + self._views.staging_per_image * knobs.images(self._context, trial.requested).own_copy
        return dataclasses.replace(
            trial,
            effective=first.effective,
            images_per_second=images / seconds,
            wait_share=wait / seconds,
            costs=Costs(
                device=(seconds - wait) / images,
                transfer=first.transfer / images,
                trainer_cpu=sum(r.cpu for r in reports) / images,
                load=sum(r.load for r in reports) / images,
                augment=sum(r.augment for r in reports) / images,
            ),
            steps=first.steps,
            val_seconds=val,
            gap_seconds=gap,
            epoch_seconds=data.train_images * seconds / images + val + gap,
            setup_seconds=first.startup + data.images * one_off + val,  # training ends with one more validation
            closed_augment_seconds=first.closed_augment_per_image,
            peak_ram_bytes=sum(r.ram_bytes for r in reports),
            peak_gpu_bytes=max((r.gpu_bytes for r in reports if r.gpu_bytes is not None), default=None),
        )

    def _failed(self, trial: Trial, status: Status, message: str, log: str) -> Trial:
        path: str | None = str(self._logs / f"{status}-{storage.digest(trial.requested, trial.purpose)}.log")
        try:
            storage.write_atomically(Path(str(path)), f"{trial.requested}\n{message}\n\n{log}")
        except YolotuneError:
            path = None
        remedy = REMEDIES[status]
        if status == "shm":
            remedy = (
                f"{footprint.shm_advice(self._context, trial.requested, self._options.headroom)}, or use fewer workers."
            )
        return dataclasses.replace(trial, status=status, message=message, remedy=remedy, log=path)

    def verify(self, settings: Settings) -> tuple[Check, ...]:
        checks = child_task(
            self._children, self._context.machine, "verify", self._spec(Request(settings, False)), math.inf
        )
        return tuple(storage.load(list[Check], checks))

    def measure(self, request: Request) -> Trial:
        start, settings = time.monotonic(), request.settings
        try:
            child = self._children.start("burst", self._spec(request), settings.ranks)
        except (OSError, ChildTaskFailed) as error:
            full = isinstance(error, OSError) and error.errno in {errno.ENOSPC, errno.EDQUOT}
            trial = Trial(settings, "crash", time.monotonic() - start, request.purpose)
            return self._failed(trial, getattr(error, "status", "disk_full" if full else "crash"), str(error), "")
        with nvml.session():
            sampler = Sampler(self._context.gpus(settings.devices))

            def tick() -> None:
                sampler.sample()
                self._tick()

            stall = self._options.stall + _SLOW_START * knobs.setup_seconds(self._context, settings)
            watched = watch(child, self._context.machine, request.limit_seconds - time.monotonic() + start, stall, tick)
        status, message = watched.status, watched.message
        if status == "crash" and shutil.disk_usage(child.folder).free < 1 << 20:
            status = "disk_full"  # with no room, the child could not even say so
        shutil.rmtree(child.folder, ignore_errors=True)
        trial = Trial(settings, "ok", time.monotonic() - start, request.purpose, peak_shm_bytes=watched.shm_bytes)
        if status != "ok":
            return self._failed(
                dataclasses.replace(trial, peak_ram_bytes=watched.ram_bytes), status, message, child.log
            )
        reports = [storage.load(BurstReport, state["result"]) for state in child.states]
        for report in reports:
            trial = dataclasses.replace(trial, accelerations=report.accelerations, check_seconds=report.check_seconds)
            if changes := _alterations(settings, report.effective):
                message = " ".join([changes, *(f"({use.reason})" for use in report.accelerations if use.reason)])
                trial = dataclasses.replace(trial, effective=report.effective)
                return self._failed(trial, "altered", message, child.log)
        return self._measured(dataclasses.replace(trial, telemetry=sampler.during(*reports[0].window)), reports)
