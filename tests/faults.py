"""Real trainers that go wrong, or that tell what they saw."""

import contextlib
import gc
import json
import os
import signal
import sys
import time
import uuid
import weakref
from pathlib import Path
from typing import ClassVar

import psutil
import torch
import torch.distributed as dist
from ultralytics.models.yolo import detect
from ultralytics.models.yolo.classify import ClassificationTrainer


class DetectionTrainer(detect.DetectionTrainer):
    yolotune_may_add_processes = True


class Stepping(DetectionTrainer):
    def preprocess_batch(self, batch):
        self.steps = getattr(self, "steps", 0) + 1
        self.on_step(batch)
        return super().preprocess_batch(batch)


class GpuOom(Stepping):
    def on_step(self, batch):
        if len(batch["img"]) > 8:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class OomOnDenseLabels(Stepping):
    def on_step(self, batch):
        if len(batch["img"]) > 8 and len(batch["cls"]) / len(batch["img"]) > 60:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Allocator(Stepping):
    def on_step(self, batch):
        torch.empty(1 << 60, dtype=torch.uint8)


class Glutton(Stepping):
    def on_step(self, batch):
        self.held = []
        for _ in range(80):  # far past the limit, as other tests may free memory meanwhile
            self.held.append(b"x" * (100 << 20))
            time.sleep(0.1)


class Shares(Stepping):
    def on_step(self, batch):
        if self.steps == 1:
            self.held = torch.ones(256 << 20, dtype=torch.uint8).share_memory_()


class KillsWorker(Stepping):
    def on_step(self, batch):
        if self.steps == 2:
            psutil.Process().children()[0].kill()
            time.sleep(1)


class Stalls(Stepping):
    def on_step(self, batch):
        time.sleep(600)


class SlowStep(Stepping):
    def on_step(self, batch):
        end = time.monotonic() + 3 * (self.steps == 1)
        while time.monotonic() < end:
            pass


class Litters(DetectionTrainer):
    """Its checkpoint makes a full garbage collection due, and fails if one runs."""

    def save_model(self):
        before = gc.get_stats()[2]["collections"]
        self.litter = [[] for _ in gc.get_objects()]
        if gc.get_stats()[2]["collections"] > before:
            raise RuntimeError("A full collection was timed.")
        return super().save_model()


class Waits(Stepping):
    """Hangs in any trial that has workers, so that a test can interrupt the sweep there."""

    def on_step(self, batch):
        if self.train_loader.num_workers and (flag := Path(os.environ["TEST_HOLD"])).exists():
            flag.write_text("held")
            time.sleep(600)


class SecondRankDies(Stepping):
    def on_step(self, batch):
        if dist.is_initialized() and dist.get_rank() == 1 and self.steps == 2:
            os.kill(os.getpid(), signal.SIGSEGV)


class Scaled(DetectionTrainer):
    def _setup_train(self):
        super()._setup_train()
        loss = self.model.loss
        self.model.loss = lambda *args: (lambda value, items: (value * self.factor, items))(*loss(*args))


class Nan(Scaled):
    factor = float("nan")


class Infinite(Scaled):
    factor = float("inf")


class Zero(Scaled):
    factor = 0.0


class NoRoomForCache(DetectionTrainer):
    def build_dataset(self, *args):
        memory = psutil.virtual_memory()._replace(available=1)
        psutil.virtual_memory = lambda: memory
        return super().build_dataset(*args)


class Witness(Stepping):
    """Appends what each step saw to the file named by the `source` argument, which training ignores."""

    def _setup_train(self):
        super()._setup_train()
        self.types = {}
        network = getattr(self.model, "module", self.model)
        network.model[0].conv.register_forward_hook(lambda m, i, out: self.types.update(network=str(out.dtype)))

    def note(self, **seen):
        with open(self.args.source, "a") as file:
            print(json.dumps(seen), file=file)

    def on_step(self, batch):
        dataset, val = self.train_loader.dataset, getattr(self, "test_loader", None)
        self.note(
            mosaic=bool(dataset.transforms[0][0].p) if hasattr(dataset.transforms[0], "transforms") else None,
            lr=min(group["initial_lr"] for group in self.optimizer.param_groups),
            decay=max(group["weight_decay"] for group in self.optimizer.param_groups),
            length=len(dataset),
            held=sum(image is not None for image in dataset.ims) if isinstance(dataset.ims, list) else None,
            prefetch=self.train_loader.prefetch_factor,
            val=val and [val.num_workers, val.batch_size],
            cores=psutil.Process().cpu_affinity(),
            loss=self.loss is not None and str(self.loss.dtype),
            **self.types,
        )

    def optimizer_step(self):
        super().optimizer_step()
        if dist.is_initialized():
            self.note(rank=dist.get_rank(), weights=sum(p.double().abs().sum().item() for p in self.model.parameters()))


class SlowOptimizer(DetectionTrainer):
    def optimizer_step(self):
        time.sleep(0.2)
        super().optimizer_step()


class CountsOptimizerSteps(DetectionTrainer):
    """Without a hook, which no check would call."""

    note = Witness.note

    def _setup_train(self):
        super()._setup_train()
        step = DetectionTrainer.optimizer_step.__code__
        sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is step and self.note(stepped=True))


class NotesItsLossScale(DetectionTrainer):
    note = Witness.note

    def optimizer_step(self):
        before = self.scaler.get_scale()
        super().optimizer_step()
        self.note(before=before, after=self.scaler.get_scale())


class NotesItsImages(Stepping):
    note = Witness.note

    def on_step(self, batch):
        self.note(images=len(batch["img"]))


class NoCompiler(DetectionTrainer):
    def _setup_train(self):
        from torch._inductor import config

        config.cpp.cxx = ("no-such-compiler",)
        super()._setup_train()


class PhonesHome(Stepping):
    """Tries the test's proxy, as a library might."""

    def on_step(self, batch):
        import requests

        with contextlib.suppress(OSError):
            requests.get(os.environ["http_proxy"], timeout=5)


class Interrupted(DetectionTrainer):
    """Ctrl-C at the start of the second epoch, unless it was resumed."""

    def run_callbacks(self, event):
        super().run_callbacks(event)
        if event == "on_train_epoch_start" and self.epoch == 1 and not self.resume:
            raise KeyboardInterrupt


class Killed(DetectionTrainer):
    """SIGKILL in the second epoch, unless it was resumed."""

    def get_validator(self):
        def kill(trainer):
            if self.epoch == 1 and not self.resume:
                os.kill(os.getpid(), signal.SIGKILL)

        self.add_callback("on_train_batch_start", kill)
        return super().get_validator()


class FirstRankRaises(Stepping):
    rank = 0

    def on_step(self, batch):
        if self.steps == 2 and dist.get_rank() == self.rank:
            raise ValueError("on purpose")


class SecondRankRaises(FirstRankRaises):
    rank = 1


if "TEST_GROUP_HANGS" in os.environ:
    dist.destroy_process_group = lambda: time.sleep(3600)


class NotesItsGradient(ClassificationTrainer):
    yolotune_may_add_processes = True

    def optimizer_step(self):
        *_, bias = self.model.parameters()
        (self.save_dir / "gradient").write_text(str(float(bias.grad.norm())))
        super().optimizer_step()


class TakesAnObject(DetectionTrainer):
    """Calls whatever it was given as `embed`, which training ignores."""

    def __init__(self, overrides, **more):
        overrides.pop("embed")[0]()
        super().__init__(overrides=overrides, **more)


class WrongInChannelsLast(DetectionTrainer):
    def optimizer_step(self):
        for weight in self.model.parameters() if not self.model.model[1].conv.weight.is_contiguous() else ():
            if weight.grad is not None:
                weight.grad.mul_(1.01)
        super().optimizer_step()


class Identifies(Witness):
    """Tells which process, trainer and loader took each step."""

    def on_step(self, batch):
        for each in (self, self.train_loader):
            vars(each).setdefault("mark", uuid.uuid4().hex)
        self.note(
            process=os.getpid(),
            model=self.mark,
            loader=self.train_loader.mark,
            workers=[child.pid for child in psutil.Process().children()],
            images=len(batch["img"]),
            mosaic=bool(self.train_loader.dataset.transforms[0][0].p),
            dense="dense" in batch["im_file"][0],
            decoded=sum(image is not None for image in self.train_loader.dataset.ims),
        )


class Idle(Identifies):
    """Like a GPU's trainer, it leaves the cores to its workers."""

    def on_step(self, batch):
        super().on_step(batch)
        time.sleep(0.6)


class Hungry(Stepping):
    def on_step(self, batch):
        if len(batch["img"]) > 8:
            b"x" * (600 << 20)


class BearsNoChange(Stepping):
    def on_step(self, batch):
        assert vars(self).setdefault("first_batch", len(batch["img"])) == len(batch["img"])


class Spins(Stepping):
    """As a rank does that waits for another."""

    def on_step(self, batch):
        while True:
            pass


class StartsSlowly(DetectionTrainer):
    """Waits for a slow disk, as an import does."""

    def _setup_train(self):
        self.held = [(time.sleep(0.1), b"x" * (4 << 20)) for _ in range(30)]
        super()._setup_train()


class CountsBoxes(Witness):
    def get_validator(self):
        validator = super().get_validator()
        update = validator.update_metrics
        validator.update_metrics = lambda found, batch: (self.note(boxes=len(found[0]["conf"])), update(found, batch))
        return validator


class CountsTrainers(Witness):
    alive: ClassVar = weakref.WeakSet()

    def on_step(self, batch):
        self.alive |= {self, self.train_loader.loader}
        self.note(alive=len(self.alive))


class CaptureFailsAtOnce(DetectionTrainer):
    """CUDA refuses a capture although the trial run went well, and torch is too old to recover from that."""

    at_epoch = 0

    def run_callbacks(self, event):
        from yolotune.training.accelerations.state import pool
        from yolotune.training.trainer import CaptureFailed

        def refuse(self, work):
            raise CaptureFailed("CUDA error: operation failed due to a previous error during capture")

        if event in {"on_train_start", "on_train_epoch_start"} and getattr(self, "epoch", 0) == self.at_epoch:
            pool.GraphPool.record = refuse
            self.model.model[0].bn.momentum = 0.05  # so that it must record again
        super().run_callbacks(event)


class CaptureFailsLater(CaptureFailsAtOnce):
    at_epoch = 1


class NotesExchanges(DetectionTrainer):
    def run_callbacks(self, event):
        from yolotune.training.accelerations.state import workspace

        super().run_callbacks(event)
        if event == "on_train_start":
            self.notes, exchange = (
                {"exchanges": 0, "replays": 0, "losses": [], "starts": []},
                torch.distributed.all_reduce,
            )

            def counted(tensor, *args, **options):
                self.notes["exchanges"] += tensor.numel() > 1000
                return exchange(tensor, *args, **options)

            torch.distributed.all_reduce = counted
            leader = self.save_dir.parent / "plain/rank-0.pt"
            self.leading = iter(torch.load(leader, "cpu")["starts"]) if leader.exists() else None
        elif event == "on_train_batch_start" and self.leading:  # or the network would magnify rounding in every step
            for weight, value in zip(self.model.parameters(), next(self.leading), strict=True):
                weight.data.copy_(value)
        elif event == "on_train_batch_start":
            self.notes["starts"].append([weight.detach().clone() for weight in self.model.parameters()])
        elif event == "on_train_batch_end":
            self.notes["losses"].append(self.loss.detach())
            self.notes["replays"] += workspace.of(self).replayed
        elif event == "on_train_epoch_end":
            held = {"weights": self.model.parameters(), "statistics": self.model.buffers()}
            held["averages"] = self.ema.ema.state_dict().values() if self.ema else []
            notes = self.notes | {name: [t.detach() for t in each] for name, each in held.items()}
            notes["moments"] = [kept["momentum_buffer"] for kept in self.optimizer.state.values()]
            notes["steps"] = self.ema and self.ema.updates
            torch.save(notes, self.save_dir / f"rank-{torch.distributed.get_rank()}.pt")


class KeepsDdp(NotesExchanges):
    def run_callbacks(self, event):
        super().run_callbacks(event)
        if event == "on_train_start":
            self.model.require_backward_grad_sync = True


class Unfreezes(NotesExchanges):
    def run_callbacks(self, event):
        if event in {"on_train_start", "on_train_epoch_start"}:
            self.model.module.model[0].requires_grad_(getattr(self, "epoch", 0) > 0)
        super().run_callbacks(event)
