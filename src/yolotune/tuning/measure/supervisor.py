"""Implements `Measure` by running real trials in child processes."""

import dataclasses
import errno
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yolotune import knobs
from yolotune.dataset.sample import Sample
from yolotune.domain import records
from yolotune.domain.errors import InputError, YolotuneError
from yolotune.domain.job import Context
from yolotune.domain.machine import Machine
from yolotune.domain.options import LONGEST_SHARE, Options
from yolotune.domain.placement import rank_cores
from yolotune.domain.protocol import TrialReport, TrialSpec
from yolotune.domain.settings import Settings
from yolotune.domain.trial import OUT_OF_MEMORY, REMEDIES, STRESS_TEST, Check, Request, Status, Trial
from yolotune.inputs import paths
from yolotune.probe import nvml
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.memory import available_now
from yolotune.probe.telemetry import Sampler
from yolotune.store import writing
from yolotune.tuning.measure import causes, projection
from yolotune.tuning.measure.children import Children
from yolotune.tuning.measure.parts import Parts
from yolotune.tuning.measure.pool import Pool
from yolotune.tuning.measure.views import Views
from yolotune.tuning.measure.watchdog import Limits, watch
from yolotune.tuning.predict import footprint
from yolotune.tuning.predict.processes import Process

_SLOW_START = 8  # a knob's set-up may take this many times its estimate before the trial counts as hung
# A trial is stopped after this many times its expected duration. A stress test has dense images, so gets twice as long.
_OVERDUE = 3
_LATE = 2  # the same for a screening trial that has had its share of the budget


class ChildTaskFailed(YolotuneError):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(
            f"A helper process failed: {message}", f"{REMEDIES[status]} `yolotune doctor` checks the install."
        )
        self.status = status


def child_task(children: Children, machine: Machine, action: str, payload: Any, limit: float = 900) -> Any:
    """Run a task that is not a trial in a child process, and return its result."""
    child = children.start(action, payload)
    try:
        watched = watch(child, machine, Limits(limit, stall=900), tick=lambda: None)
    finally:
        children.end(child)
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
        self._pool, self._parts = Pool(context, children), Parts(context)
        self._trials: list[Trial] = []
        self._ram_before: int | None = None
        self._caching: dict[str | None, float] = {}
        self._new_shape_seconds = 0.0
        self._keeps_processes, self._may_retry_warm_failure = True, True

    def _stage(self, data: str, out: Path) -> tuple[str, float]:
        job, machine = (
            dataclasses.replace(self._job, data=data, args={"scale": self._job.arg("scale")}),
            self._context.machine,
        )
        staged = child_task(
            self._children, machine, "stage", {"job": job, "out": str(out), "threads": machine.cpu.usable}
        )
        return staged["data"], staged["seconds"] / max(1, staged["images"])

    def _spec(self, request: Request) -> TrialSpec:
        context, settings = self._context, request.settings
        gpus = context.gpus(settings.devices)
        # If another job uses the GPU, leave some memory free so that it can still grow.
        shares = [g.free_bytes * (1 - self._options.headroom * bool(g.other_processes)) for g in gpus if g.free_bytes]
        data, copy, images = self._views.data(request)
        return TrialSpec(
            request=request,
            job=dataclasses.replace(self._job, data=data),
            copy=copy,
            images=images,
            train_images=context.data.train_images,
            val_images=context.data.val_images,
            cold=knobs.images(context, settings).epoch_bytes > context.machine.memory.available_bytes,
            gpu_bytes=max(1, int(min(shares)) - footprint.CUDA_CONTEXT) if shares else None,
            cores=rank_cores(context.machine, settings),
            slow_start=bool(knobs.setup_seconds(context, settings)),
            cached_share=knobs.images(context, settings).cached_share,
        )

    def _failed(self, trial: Trial, status: Status, message: str, log: str) -> Trial:
        path: str | None = str(self._logs / f"{status}-{records.digest(trial.requested, trial.purpose)}.log")
        try:
            writing.write_atomically(Path(str(path)), f"{trial.requested}\n{message}\n\n{causes.without_colours(log)}")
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
        return tuple(records.load(list[Check], checks))

    def _limits(self, spec: TrialSpec, spent: float) -> Limits:
        request, stall = spec.request, self._options.stall
        slow_start = _SLOW_START * knobs.setup_seconds(self._context, request.settings)
        overdue = math.inf
        if expected := request.expected_seconds:
            if spec.rebuild == "process":  # the search may not have expected a new process
                expected = max([expected, *(trial.wall_seconds for trial in self._trials if trial.ok)])
            overdue = _OVERDUE * (1 + (request.purpose == STRESS_TEST)) * expected + stall / 2
            if request.purpose == "screen":  # it must not eat the budget
                overdue = min(overdue, max(_LATE * expected, LONGEST_SHARE * self._options.budget))
        return Limits(request.limit_seconds - spent, stall + slow_start, overdue + slow_start)

    def _measured(
        self, request: Request, process: Process, spec: TrialSpec, trial: Trial, report: TrialReport
    ) -> Trial:
        if spec.request.settings.cache == "disk":  # only the first trial on a view has to write its files
            self._caching[spec.job.data] = max(report.cache_per_image, self._caching.get(spec.job.data, 0.0))
            report = dataclasses.replace(report, cache_per_image=self._caching[spec.job.data])
        if report.validation and request.purpose != STRESS_TEST and spec.rebuild == "process":
            self._new_shape_seconds = self._new_shape_seconds or report.validation.new_shape
        starting = max(0.0, trial.wall_seconds - report.steady_seconds)
        report = self._parts.completed(request, process, report, spec.apart)
        staging = self._views.staging_per_image * knobs.images(self._context, request.settings).own_copy
        trial = dataclasses.replace(trial, start_seconds=starting, timed_apart=spec.apart)
        return projection.projected(self._context, request, trial, report, staging, self._new_shape_seconds)

    def _run(self, request: Request, process: Process, spec: TrialSpec, start: float) -> Trial:
        if not self._pool.size:
            self._ram_before = available_now(Cgroups())
        child, asked = self._pool.send(process, spec), spec.request.settings
        with nvml.session():
            sampler = Sampler(self._context.gpus(asked.devices))

            def tick() -> None:
                sampler.sample()
                self._tick()

            limits = self._limits(spec, time.monotonic() - start)
            watched = watch(child, self._context.machine, limits, tick, self._ram_before)
        status, message = watched.status, watched.message
        if status == "crash" and shutil.disk_usage(child.folder).free < 1 << 20:
            status = "disk_full"  # on a full disk, the child could not even log the error
        shm = watched.shm_bytes if spec.rebuild == "process" else None  # in a reused process, old queues would count
        trial = Trial(
            request.settings, "ok", time.monotonic() - start, request.purpose, peak_shm_bytes=shm, rebuilt=spec.rebuild
        )
        if status != "ok":
            return self._failed(
                dataclasses.replace(trial, peak_ram_bytes=watched.ram_bytes), status, message, child.log
            )
        reports = [records.load(TrialReport, state["result"]) for state in child.states]
        # A process that times only its loader keeps the model of earlier settings, with their accelerations.
        requested = {each.name for each in knobs.accelerations(request.settings)}
        for report in reports:
            usage = tuple(use for use in report.accelerations if use.name in requested)
            trial = dataclasses.replace(trial, accelerations=usage, check_seconds=report.check_seconds)
            if changes := _alterations(asked, report.effective):
                message = " ".join([changes, *(f"({use.reason})" for use in report.accelerations if use.reason)])
                effective = report.effective.but(**request.settings.differences(asked))
                return self._failed(dataclasses.replace(trial, effective=effective), "altered", message, child.log)
        report = projection.of_all_ranks(reports)
        if report.training and not spec.apart:
            trial = dataclasses.replace(trial, telemetry=sampler.during(*report.training.span))
        return self._measured(request, process, spec, trial, report)

    def _attempt(self, request: Request) -> tuple[Trial, bool]:
        """Run one trial. Return it, and whether other trial processes were alive at the same time."""
        start, (apart, settings) = time.monotonic(), self._parts.to_time(request, self._pool.find(request))
        stock = request.stock and (settings == request.settings or knobs.is_stock(self._context, settings))
        sent = dataclasses.replace(request, settings=settings, stock=stock)
        process, scope = self._pool.take(sent, self._trials)
        try:
            spec = dataclasses.replace(
                self._spec(sent),
                rebuild=scope,
                apart=apart,
                validate=self._parts.validates(request, process),
                save=self._parts.saves(request, process),
            )
            trial = self._run(request, process, spec, start)
        except (OSError, ChildTaskFailed) as error:
            full = isinstance(error, OSError) and error.errno in {errno.ENOSPC, errno.EDQUOT}
            trial = Trial(request.settings, "crash", time.monotonic() - start, request.purpose)
            trial = self._failed(trial, getattr(error, "status", "disk_full" if full else "crash"), str(error), "")
        except BaseException:
            self._pool.clear()
            raise
        beside_others = self._pool.size > 1
        self._pool.ended(process, trial)
        return trial, beside_others

    def _should_retry_alone(self, trial: Trial, beside_others: bool) -> bool:
        """Return whether sharing the machine or reusing a process may have caused this failure.

        A GPU in exclusive mode refuses a second process, and a user's trainer may break when it is changed.
        """
        if beside_others and (trial.status in OUT_OF_MEMORY or "busy or unavailable" in trial.message):
            return True
        doubtful = trial.rebuilt != "process" and trial.status in {"crash", "bad_loss", "host_oom"}
        if not (doubtful and self._may_retry_warm_failure):
            return False
        self._may_retry_warm_failure = False
        return True

    def measure(self, request: Request) -> Trial:
        """Run a trial, and retry it alone if keeping processes alive may have made it fail.

        If the retry passes, every later trial gets a fresh process.
        """
        alone = dataclasses.replace(request, process=None)
        trial, beside_others = self._attempt(request if self._keeps_processes else alone)
        if self._should_retry_alone(trial, beside_others):
            self._pool.clear()
            again = self._attempt(dataclasses.replace(alone, limit_seconds=alone.limit_seconds - trial.wall_seconds))[0]
            self._keeps_processes = not again.ok
            lost = trial.wall_seconds
            trial = dataclasses.replace(
                again, wall_seconds=again.wall_seconds + lost, start_seconds=again.start_seconds + lost
            )
        self._trials.append(trial)
        self._parts.saw(trial)
        return trial

    def close(self) -> None:
        self._pool.clear()
