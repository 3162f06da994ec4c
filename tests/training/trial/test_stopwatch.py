"""The stopwatch against a queue whose steady state is known, on a simulated clock."""

import random
from types import SimpleNamespace

import pytest
import torch

from yolotune.domain.settings import Settings
from yolotune.domain.trial import Request
from yolotune.training import device, step_clock
from yolotune.training.trial import feed, stopwatch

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
    def watch(
        pipeline, kind="cpu", first_step=10.0, crowding=1.0, jitter=0.0, rate_to_beat=None, nbs=64, optimizer=0.0
    ):
        for module in (device, feed, step_clock, stopwatch):
            monkeypatch.setattr(module, "time", pipeline)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: pipeline.synchronised.append(pipeline.now))
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event())
        trainer = SimpleNamespace(
            args=SimpleNamespace(nbs=nbs),
            batch_size=64,
            device=torch.device(kind),
            loss=torch.ones(1),
            model=torch.nn.Identity(),
        )
        request, rng = Request(Settings(batch=64), True, rate_to_beat=rate_to_beat), random.Random(0)
        watch = stopwatch.Stopwatch(trainer, request, clock := step_clock.StepClock(), lambda: None)
        for index, _ in enumerate(feed.Feed(pipeline, watch.train)):
            clock.before_callbacks(trainer, "on_train_batch_start")
            pipeline.sleep(
                WORK * (crowding if pipeline.racing else rng.uniform(1 - jitter, 1 + jitter)) if index else first_step
            )
            if watch.step_now:
                clock.optimizer_step(trainer, lambda: pipeline.sleep(optimizer))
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


@pytest.mark.parametrize(
    ("jitter", "rate_to_beat", "seconds"), [(0.0, None, 0.84), (0.9, None, 2.5), (0.9, 800, 2.5), (0.9, 2000, 0.55)]
)
def test_a_window_ends_early_once_it_is_tight_or_has_clearly_lost(stepped, jitter, rate_to_beat, seconds):
    timing = stepped(Pipeline(2, 0.1 * WORK), jitter=jitter, rate_to_beat=rate_to_beat)
    assert timing.seconds == pytest.approx(seconds, abs=0.25)


@pytest.mark.parametrize("workers", [1, 2, 16])
@pytest.mark.parametrize("prefetched", [0, 100])
def test_the_loader_alone_is_timed_past_what_it_had_prefetched(monkeypatch, workers, prefetched):
    pipeline = Pipeline(workers, WORK)
    for module in (feed, stopwatch):
        monkeypatch.setattr(module, "time", pipeline)
    pipeline.sleep(prefetched)
    timing = stopwatch.time_loader(feed.Feed(pipeline, None), Request(Settings(), True), lambda: None)
    assert timing.seconds / len(timing.steps) == pytest.approx(WORK)


def test_workers_that_race_to_refill_the_queue_are_not_held_against_the_device(stepped):
    timing = stepped(Pipeline(16, 0.9 * WORK), "cuda", crowding=2.5)
    assert timing.seconds / len(timing.steps) == pytest.approx(WORK)


def test_the_device_is_waited_for_only_at_a_windows_ends(stepped):
    timing = stepped(pipeline := Pipeline(2, 0.3 * WORK), "cuda")
    assert len(timing.steps) > 5 and pipeline.synchronised == list(timing.span)


def test_a_window_has_the_seconds_of_one_optimizer_step_at_its_real_frequency(stepped):
    timing = stepped(Pipeline(2, 0.1 * WORK), nbs=256, optimizer=0.02)
    assert len(timing.optimizing) > 1 and timing.totals().optimizer_seconds == pytest.approx(0.02)
    assert timing.seconds / len(timing.steps) == pytest.approx(WORK + 0.02 / 4)


@pytest.mark.parametrize(("cycle", "whole"), [(3, True), (16, True), (64, False)])
def test_ranks_meet_only_after_optimizer_steps_where_a_window_holds_a_cycle(stepped, monkeypatch, cycle, whole):
    pipeline, meetings = Pipeline(2, 0.1 * WORK), []
    monkeypatch.setattr(stopwatch.ranks, "size", lambda: 2)
    monkeypatch.setattr(stopwatch.ranks, "slowest", lambda *values: meetings.append(pipeline.now) or list(values))
    timing = stepped(pipeline, first_step=WORK, nbs=64 * cycle)
    met_after = [round((at - timing.span[0]) / WORK) for at in meetings if at > timing.span[0]]
    assert met_after and all(timing.steps[steps - 1].optimizer for steps in met_after) == whole
    assert timing.seconds < 3
