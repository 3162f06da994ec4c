"""Scans a dataset's images and labels in several processes, and scans again only the files that have changed."""

import contextlib
import functools
import hashlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolotune.domain.trial import Check
from yolotune.knobs.accelerations import MANY_IMAGES
from yolotune.probe.cgroup import Cgroups
from yolotune.probe.cpu import probe_cpu
from yolotune.store.scans import Scanned, ScanStore
from yolotune.training import garbage
from yolotune.training.accelerations import Accelerator, Unavailable, described
from yolotune.training.accelerations.checks import compare
from yolotune.training.accelerations.checks.audit import Audit
from yolotune.training.compat import datasets, loaders, open_pack, scanning
from yolotune.training.lifeline import die_with
from yolotune.training.switch import Switch
from yolotune.training.trainer import is_trial
from yolotune.training.usercode import patches

_ON_THE_DATASET = "_yolotune_scan"
_CHUNK, _STORED_EVERY, _AUDITED, _MOST_PROCESSES = 200, 20_000, 16, 16
_SETTLED_SECONDS = 2.0  # some file systems keep times no finer, so a newer file could change again unseen


@dataclass
class _Outcome:
    ours: int = 0
    """How many images it has answered for. Ultralytics' threads scanned the rest."""
    images: int = 0
    audited: Check | None = None
    reason: str | None = None


def _stamp(job: scanning.Job) -> bytes:
    """Return a hash of the job and the state of its files, or nothing if one has only just changed."""
    states = []
    for file in scanning.files_in(job):
        with contextlib.suppress(OSError):  # a missing label is a state too
            now = os.stat(file)
            if abs(time.time() - now.st_ctime) < _SETTLED_SECONDS:
                return b""
            states.append((file, now.st_size, now.st_mtime_ns, now.st_ctime_ns))
    return hashlib.blake2b(repr((job, states)).encode(), digest_size=16).digest()


def _scanned(check: scanning.Check, job: scanning.Job, known: bytes | None) -> Scanned | None:
    """Scan the job, unless its files still have the `known` stamp. An empty result leaves it to the trainer."""
    if (stamp := _stamp(job)) == known:
        return None
    try:
        return Scanned(stamp, pickle.dumps(check(job)))
    except scanning.NeedsAPlugin:
        return Scanned(b"", b"")


def _scanned_chunk(check: scanning.Check, chunk: list[tuple[scanning.Job, bytes | None]]) -> list[Scanned | None]:
    return [_scanned(check, *task) for task in chunk]


def _start_a_helper(owner: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    scanning.refuse_plugins()
    die_with(owner)


def _helpers() -> Executor:
    """Return forked processes where that is safe. A spawned one would import the user's script again."""
    count = max(scanning.threads(), min(probe_cpu(Cgroups(), os.environ, Path("/")).usable, _MOST_PROCESSES))
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(scanning.threads())
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_a_helper, (os.getpid(),))


def _image_of(job: scanning.Job) -> bytes:
    return os.fsencode(scanning.files_in(job)[0])


def _audit(check: scanning.Check, jobs: list[scanning.Job], known: dict[bytes, Scanned]) -> Check | None:
    audit = Audit()
    for job in random.Random().sample(jobs, min(_AUDITED, len(jobs))):
        if (stored := known.get(_image_of(job))) and stored.stamp == _stamp(job):
            audit.require_same("labels", compare.identical(pickle.loads(stored.result), check(job)))
    return audit.worst


def _our_results(check: scanning.Check, jobs: list[scanning.Job], store: ScanStore, outcome: _Outcome) -> Iterator[Any]:
    known, new = store.read(), []
    outcome.audited = _audit(check, jobs, known)
    tasks = [(job, stored.stamp if (stored := known.get(_image_of(job))) else None) for job in jobs]
    chunks = [tasks[start : start + _CHUNK] for start in range(0, len(tasks), _CHUNK)]
    helpers = _helpers()
    try:
        answers = (each for chunk in helpers.map(functools.partial(_scanned_chunk, check), chunks) for each in chunk)
        for job, fresh in zip(jobs, answers, strict=True):
            pickled = (fresh or known[_image_of(job)]).result
            result = pickle.loads(pickled) if pickled else check(job)
            if fresh and fresh.stamp and not scanning.has_a_message(result):  # its cause may pass, or be repaired
                new.append((_image_of(job), fresh))
            if len(new) >= _STORED_EVERY:
                store.add(new)
                new.clear()
            yield result
            if not (pickled or scanning.has_a_message(result)):  # the images need a plugin that the helpers lack
                return
    finally:
        helpers.shutdown(cancel_futures=True)
        store.add(new)


def _results(dataset: Any, check: scanning.Check, jobs: list[scanning.Job]) -> Iterator[Any]:
    setattr(dataset, _ON_THE_DATASET, outcome := _Outcome(images=len(jobs)))
    if len(jobs) >= MANY_IMAGES:
        code = f"{check.__name__} {open_pack.decoders()} {np.__version__} {patches.pillow_switches()}"
        store = ScanStore(scanning.split_of(dataset), code)
        try:
            with contextlib.closing(_our_results(check, jobs, store, outcome)) as results:  # type: ignore[type-var]
                for result in results:
                    outcome.ours += 1
                    yield result
        except Exception as error:
            outcome.reason = described(error)
            store.delete()
    yield from scanning.plainly(check, jobs[outcome.ours :])


class Scan(Accelerator):
    """Its work is done while the datasets are built. As an accelerator, it only reports that."""

    rehearsed, counted = False, "images"

    @staticmethod
    @contextlib.contextmanager
    def building(trainer: Any) -> Iterator[None]:
        def refused(dataset: Any, reason: str) -> None:
            setattr(dataset, _ON_THE_DATASET, _Outcome(reason=reason))

        with (
            garbage.paused(),
            contextlib.nullcontext() if is_trial(trainer) else scanning.mapped_by(_results, refused),
        ):
            yield

    @staticmethod
    def attach(dataset: Any, mode: str) -> Switch | None:
        if reason := getattr(dataset, _ON_THE_DATASET, _Outcome()).reason:
            raise Unavailable(reason)
        return None

    def _outcomes(self) -> list[_Outcome]:
        found = (datasets.innermost(loader.dataset) for loader in loaders.of(self.trainer))
        return [getattr(dataset, _ON_THE_DATASET, _Outcome()) for dataset in found]

    def own_check(self) -> Check | None:
        return next(filter(None, (each.audited for each in self._outcomes())), None)

    def own_counts(self) -> tuple[int, int]:
        outcomes = self._outcomes()
        return sum(each.ours for each in outcomes), sum(each.images - each.ours for each in outcomes)
