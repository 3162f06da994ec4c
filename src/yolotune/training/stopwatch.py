"""Times a stretch of steady training, and of validation, from inside the real trainer's loop."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist

from yolotune.domain.trial import STRESS_TEST, Request
from yolotune.training import device
from yolotune.training.compat import loaders
from yolotune.training.feed import Feed
from yolotune.training.observe import Step, StepClock

# The loader against the device. Between these two, a burst times both steady states and keeps the one that holds.
# They were chosen on the paced devices.
_CLEARLY_FASTER, _CLEARLY_SLOWER = 1.15, 2.0
_WAITING = 0.02  # of the time: more than taking batches from a queue costs


class BadLoss(Exception):
    pass


@dataclass
class Timing:
    steps: list[Step] = field(default_factory=list)
    seconds: float = 0.0
    cpu: float = 0.0
    span: tuple[float, float] = (0.0, 0.0)
    """Its start and end, by the wall clock."""

    @property
    def wait(self) -> float:
        return sum(step.wait for step in self.steps)


class Stopwatch:
    def __init__(
        self, trainer: Any, request: Request, clock: StepClock, beat: Callable[[], None], slow_start: bool = False
    ) -> None:
        self.trainer = trainer
        self.request = request
        self.clock = clock
        self.beat = beat
        self.slow_start = slow_start or device.plans_each_shape(trainer.device)
        self.cycle = max(round(trainer.args.nbs / trainer.batch_size), 1)
        self.warm: list[Step] = []
        self.timed = Timing()
        self.closed: list[Step] = []
        self.validated: list[Step] = []
        self.losses: list[Any] = []
        self.validating = 0.0
        self.step_now = False
        self._votes: Any = None

    def _step(self, feed: Feed, into: list[Step], optimize: bool = False) -> Generator[Any, None, None]:
        self.clock.asked()
        batch, loading = feed.fetch()
        self.step_now = optimize
        yield batch
        into.append(replace(self.clock.step, **loading))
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
            if spent >= window / 6 or (work > 3 * window and not self.slow_start):
                return work, loading

    def _time(self, feed: Feed, pace: float, multiple: int = 1, starved: bool = False) -> Generator[Any, None, Timing]:
        """About a window's worth of steps that take `pace` seconds each, in a multiple of `multiple`."""
        window, timing = self.request.window_seconds, Timing()
        if math.lcm(multiple, self.cycle) * pace <= 1.5 * window:
            multiple = math.lcm(multiple, self.cycle)
        count = multiple * math.ceil(max(round(window / pace), 1 if pace > 2 * window else 2) / multiple)

        device.synchronise(self.trainer.device)
        opened, start, cpu = time.time(), time.perf_counter(), time.process_time()
        for index in range(count):
            yield from self._step(feed, timing.steps, optimize=(count - 1 - index) % self.cycle == 0)
        device.synchronise(self.trainer.device)
        timing.seconds, timing.cpu = time.perf_counter() - start, time.process_time() - cpu
        timing.span = opened, time.time()
        # A window too short for whole accumulation cycles holds more than its share of optimizer steps.
        if not starved and (optimizing := [step.optimizer.seconds for step in timing.steps if step.optimizer]):
            timing.seconds -= sum(optimizing) * (1 - count / self.cycle / len(optimizing))
        return timing

    def _fed(self, feed: Feed, pace: float) -> Generator[Any, None, Timing]:
        """From a full queue: the steady state where the loader keeps up."""
        window = self.request.window_seconds
        feed.settle(2 * window)
        timing = yield from self._time(feed, pace)
        if (seconds := self._slowest(timing.seconds)[0]) < window / 3:  # only the first steps were slow
            timing = yield from self._time(feed, seconds / len(timing.steps))
        return timing

    def _starved(self, feed: Feed, work: float, loading: float) -> Generator[Any, None, Timing]:
        """From an empty queue: the steady state where it does not. Workers deliver in rounds, so time whole ones."""
        workers = feed.num_workers
        feed.drain(loading)
        yield from self._step(feed, self.warm)
        return (yield from self._time(feed, max(work, loading / workers), workers, loading / workers > work))

    def train(self, feed: Feed) -> Iterator[Any]:
        workers = feed.num_workers
        work, loading = yield from self._warm_up(feed)
        if workers and loading / workers > _CLEARLY_SLOWER * work:
            self.timed = yield from self._starved(feed, work, loading)
        else:
            self.timed = yield from self._fed(feed, work if workers else work + loading)
            steps = self.timed.steps
            work, loading = self._slowest(fmean(s.work for s in steps), fmean(s.load + s.augment for s in steps))
            if workers and loading / workers * _CLEARLY_FASTER > work:
                # Workers that do keep up race to refill an empty queue, on cores that the trainer would have had.
                starved = yield from self._starved(feed, work, loading)
                if self._slowest(starved.wait / starved.seconds)[0] > _WAITING:
                    self.timed = starved
        self.check_loss()

    def stress_test(self, feed: Feed) -> Iterator[Any]:
        """The first epoch takes two optimizer steps; the second, after mosaic has closed, takes one."""
        timed = self.timed
        if timed.steps:
            yield from self._step(feed, self.closed, optimize=True)
        else:
            yield from self._step(feed, self.warm, optimize=True)
            opened = time.time()
            while True:
                yield from self._step(feed, timed.steps, optimize=True)
                timed.seconds = sum(s.wait + s.work for s in timed.steps)
                if self._slowest(timed.seconds)[0] >= self.request.window_seconds / 3:
                    break
            timed.span = opened, time.time()
        feed.settle(2 * self.request.window_seconds)
        self.check_loss()

    def validate(self, feed: Feed) -> Iterator[Any]:
        opened = time.perf_counter()
        for _ in range(len(feed)):
            batch, loading = feed.fetch()
            if device.plans_each_shape(self.trainer.device):  # which the real job pays for in its first epoch alone
                yield dict(batch)
                device.synchronise(self.trainer.device)
            self.clock.received()
            yield batch
            device.synchronise(self.trainer.device)
            self.clock.finished()
            self.validated.append(replace(self.clock.step, **loading))
            self.beat()
            if time.perf_counter() - opened > self.request.window_seconds / 2:
                break
        if self.request.purpose == STRESS_TEST:
            feed.settle(2 * self.request.window_seconds)
        if loaders.is_sharded(feed):  # or waiting for a rank that took one more batch would count in every epoch
            self._slowest(0.0)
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
