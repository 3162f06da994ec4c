"""Times a stretch of steady training, and of validation, from inside the real trainer's loop."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.distributed as dist

from yolotune.domain.trial import Request
from yolotune.training import device
from yolotune.training.feed import Feed, Step

# The loader is taken to set the pace unless it is this much faster than the device.
_CLEARLY_FASTER = 1.3


class BadLoss(Exception):
    pass


class Stopwatch:
    def __init__(self, trainer: Any, request: Request, beat: Callable[[], None]) -> None:
        self.trainer = trainer
        self.request = request
        self.beat = beat
        self.cycle = max(round(trainer.args.nbs / trainer.batch_size), 1)
        self.warm: list[Step] = []
        self.timed: list[Step] = []
        self.closed: list[Step] = []
        self.validated: list[Step] = []
        self.losses: list[Any] = []
        self.optimizer_seconds: list[float] = []
        self.seconds = self.cpu = self.transfer = self.validating = 0.0
        self.window = (0.0, 0.0)
        self.step_now = False
        self._votes: Any = None

    def _step(self, feed: Feed, into: list[Step], optimize: bool = False) -> Generator[Any, None, None]:
        batch, step = feed.fetch()
        self.step_now = optimize
        start = time.perf_counter()
        yield batch
        step.work = time.perf_counter() - start
        into.append(step)
        self.losses.append(self.trainer.loss.detach())
        self.beat()

    def _slowest(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks, so that all of them take the same number of steps."""
        if not dist.is_initialized():
            return list(values)
        if self._votes is None:
            self._votes = dist.new_group(backend="gloo")
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._votes)
        return list(tensor.tolist())

    def _warm_up(self, feed: Feed) -> Generator[Any, None, tuple[float, float]]:
        """Step until kernels are chosen and memory is mapped. Returns the seconds of a step and of loading a batch."""
        window = self.request.window_seconds
        while True:
            yield from self._step(feed, self.warm, optimize=not self.warm)
            recent = self.warm[1:][-4:] or self.warm
            work, loading, spent = self._slowest(
                sum(s.work for s in recent) / len(recent),
                sum(s.load + s.augment for s in recent) / len(recent),
                sum(s.work + s.wait for s in self.warm[1:]),
            )
            slow_start = self.request.settings.compile or device.plans_each_shape(self.trainer.device)
            if spent >= window / 6 or (work > 3 * window and not slow_start):
                return work, loading

    def train(self, feed: Feed) -> Iterator[Any]:
        yield from self._time(feed)
        if self._slowest(self.seconds)[0] < self.request.window_seconds / 3:  # only the first steps were slow
            self.warm, self.timed = self.warm + self.timed, []
            yield from self._time(feed)
        self.check_loss()

    def _time(self, feed: Feed) -> Iterator[Any]:
        window, workers = self.request.window_seconds, feed.num_workers
        work, loading = yield from self._warm_up(feed)
        pace, multiple = (max(work, loading / workers) if workers else work + loading), 1
        if workers and loading / workers * _CLEARLY_FASTER > work:
            feed.drain(loading)
            yield from self._step(feed, self.warm)
            multiple = workers  # they deliver in rounds, and a window must hold whole ones
        else:
            feed.settle(2 * window)
        loader_paced = bool(workers) and loading / workers > work
        if math.lcm(multiple, self.cycle) * pace <= 1.5 * window:
            multiple = math.lcm(multiple, self.cycle)
        count = multiple * math.ceil(max(round(window / pace), 1 if pace > 2 * window else 2) / multiple)

        device.synchronise(self.trainer.device)
        self.optimizer_seconds.clear()
        self.transfer = 0.0
        opened, start, cpu = time.time(), time.perf_counter(), time.process_time()
        for index in range(count):
            yield from self._step(feed, self.timed, optimize=(count - 1 - index) % self.cycle == 0)
        device.synchronise(self.trainer.device)
        self.seconds, self.cpu = time.perf_counter() - start, time.process_time() - cpu
        self.window = (opened, time.time())
        # A window too short for whole accumulation cycles holds more than its share of optimizer steps.
        if not loader_paced:
            taken = len(self.optimizer_seconds)
            self.seconds -= sum(self.optimizer_seconds) * (1 - count / self.cycle / taken)

    def soak(self, feed: Feed) -> Iterator[Any]:
        """The first epoch takes two optimizer steps; the second, after mosaic has closed, takes one."""
        if self.timed:
            yield from self._step(feed, self.closed, optimize=True)
        else:
            yield from self._step(feed, self.warm, optimize=True)
            opened = time.time()
            while True:
                yield from self._step(feed, self.timed, optimize=True)
                self.seconds = sum(s.wait + s.work for s in self.timed)
                if self._slowest(self.seconds)[0] >= self.request.window_seconds / 3:
                    break
            self.window = (opened, time.time())
        feed.settle(2 * self.request.window_seconds)
        self.check_loss()

    def validate(self, feed: Feed) -> Iterator[Any]:
        opened = time.perf_counter()
        for _ in range(len(feed)):
            batch, step = feed.fetch()
            if device.plans_each_shape(self.trainer.device):  # which the real job pays for in its first epoch alone
                yield dict(batch)
                device.synchronise(self.trainer.device)
            start = time.perf_counter()
            yield batch
            device.synchronise(self.trainer.device)
            step.work = time.perf_counter() - start
            self.validated.append(step)
            self.beat()
            if time.perf_counter() - opened > self.request.window_seconds / 2:
                break
        if self.request.purpose == "soak":
            feed.settle(2 * self.request.window_seconds)
        self.validating = time.perf_counter() - opened

    def full_validation(self, feed: Feed, images: float) -> float:
        """The loop's seconds for `images` once its workers are running: they prefetch while the epoch trains."""
        steps = self.validated[1:] or self.validated
        seen = sum(s.images for s in steps)
        work = images * sum(s.work for s in steps) / seen
        loading = sum(s.load + s.augment for s in steps) / seen
        if not feed.num_workers:
            return work + images * loading
        return max(work, float((images - feed.backlog * feed.batch_size) * loading / feed.num_workers))

    def check_loss(self) -> None:
        values = [float(loss) for loss in self.losses]
        if not all(map(math.isfinite, values)):
            raise BadLoss("The loss became NaN or infinite.")
        if not any(values):
            raise BadLoss("The loss was zero in every step.")
