"""The stopwatch against a queue whose steady state is known, on a simulated clock."""

from types import SimpleNamespace

import pytest
import torch

from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.training import feed, observe, stopwatch

WORK = 0.07


class Pipeline:
    """A loader and the clock. Its workers fill the queue for as long as time passes."""

    prefetch_factor, iterator = 4, None

    def __init__(self, workers, seconds_apart):
        self.num_workers, self.apart, self.now, self.ready = workers, seconds_apart, 0.0, 0.0
        self.synchronised = []

    def time(self):
        return self.now

    perf_counter = process_time = time

    def sleep(self, seconds):
        self.now += seconds
        self.ready = min(self.ready + seconds / self.apart, self.prefetch_factor * self.num_workers)

    @property
    def racing(self):
        return self.ready < self.prefetch_factor * self.num_workers - 2

    def __iter__(self):
        while True:
            self.sleep(max(0.0, 1 - self.ready) * self.apart)
            self.ready -= 1
            yield {"img": [None] * 64, "_load": [0.0], "_augment": [self.apart * self.num_workers]}


class Event:
    def record(self):
        pass

    def elapsed_time(self, other):
        return 0.0


@pytest.fixture
def stepped(monkeypatch):
    def watch(pipeline, kind="cpu", first_step=10.0, crowding=1.0):
        for module in (feed, observe, stopwatch):
            monkeypatch.setattr(module, "time", pipeline)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: pipeline.synchronised.append(pipeline.now))
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event())
        trainer = SimpleNamespace(
            args=SimpleNamespace(nbs=64), batch_size=64, device=torch.device(kind), loss=torch.ones(1)
        )
        watch = stopwatch.Stopwatch(trainer, Request(Settings(), True), clock := observe.StepClock(), lambda: None)
        for index, _ in enumerate(feed.Feed(pipeline, watch.train)):
            clock.before_callbacks(trainer, "on_train_batch_start")
            pipeline.sleep(WORK * (crowding if pipeline.racing else 1) if index else first_step)
            clock.optimizer_step(trainer, lambda: None)
            clock.after_callbacks(trainer, "on_train_batch_end")
        return watch.timed

    return watch


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("first_step", [WORK, 1.5, 10.0])
@pytest.mark.parametrize("workers", [2, 16])
@pytest.mark.parametrize("loader", [0.3, 0.9, 1.1, 1.5, 3.0])
def test_a_window_reads_the_slower_stage_whatever_was_prefetched(stepped, kind, first_step, workers, loader):
    timing = stepped(Pipeline(workers, loader * WORK), kind, first_step)
    assert timing.seconds / len(timing.steps) == pytest.approx(WORK * max(1, loader), rel=0.06)
    assert timing.seconds > 2


def test_workers_that_race_to_refill_the_queue_are_not_held_against_the_device(stepped):
    timing = stepped(Pipeline(16, 0.9 * WORK), "cuda", crowding=2.5)
    assert timing.seconds / len(timing.steps) == pytest.approx(WORK)


def test_the_device_is_waited_for_only_at_a_windows_ends(stepped):
    timing = stepped(pipeline := Pipeline(2, 0.3 * WORK), "cuda")
    assert len(timing.steps) > 10 and pipeline.synchronised == list(timing.span)
