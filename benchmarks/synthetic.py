"""Seeded, simulated machines that provide `measure`. Their laws are drawn at random, and are not the rate model's."""

import math
import random
from dataclasses import dataclass, field, replace

from yolotune.domain.job import Context, Dataset, Job
from yolotune.domain.machine import Cpu, Gpu, Machine, Memory, Shm, Software, Storage
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Costs, Trial
from yolotune.domain.units import GIB, MIB
from yolotune.tuning.predict.processes import Processes


def random_context(rng):
    gpus = rng.choice([0, 0, 1, 1, 1, 2, 4, 8])
    cores = rng.choice([count for count in (2, 4, 8, 16, 32, 64, 128) if count >= 2 * gpus])
    ram, card = max(16, cores * rng.choice([2, 4, 8])) * GIB, rng.choice([8, 16, 24, 80]) * GIB
    shm = rng.choice([64 * MIB, ram // 2, ram // 2, ram // 2])
    machine = Machine(
        Cpu(cores, cores, physical=cores // rng.choice([1, 2]), affinity=tuple(range(cores)), bf16=rng.random() < 0.4),
        Memory(ram, ram, ram),
        Shm(shm, shm),
        tuple(Gpu(i, f"GPU-{i}", "Simulated", card, card, rng.choice([(7, 5), (8, 6)])) for i in range(gpus)),
        libc="glibc",
    )
    side, images = rng.choice([640, 640, 1920, 4000]), rng.choice([2_000, 20_000, 200_000])
    pixels = 0.75 * side**2
    dataset = Dataset(
        images,
        images // 10,
        long_side=side,
        mean_pixels=pixels,
        mean_file_bytes=pixels / 4,
        decode_seconds=8e-9 * pixels,
    )
    job = Job(
        "yolo11n.yaml",
        "data.yaml",
        imgsz=640 if gpus else 320,
        device=",".join(map(str, range(gpus))) or "cpu",
        args={"batch": 64} if gpus > 2 else {},
    )
    disk = Storage(kind="local", free_bytes=500 * GIB)
    return Context(
        machine,
        job,
        dataset,
        rng.choice([2_600_000, 9_500_000]),
        Software(features=("bf16", "channels_last")),
        disk,
        disk,
    )


@dataclass
class Noise:
    """Each process differs and so does each window, the machine drifts, and now and then a neighbour takes a bite."""

    rng: random.Random
    spread: float = 0.04
    """Between processes, in log time. Windows within one differ by three quarters of that."""
    drift: float = 0.01
    """In six seconds."""
    bites: float = 0.03
    level: float = 0.0
    processes: dict = field(default_factory=dict)

    def draw(self, process, seconds):
        self.level += self.rng.gauss(0, self.drift * math.sqrt(seconds / 6))
        own = self.processes.setdefault(process, self.rng.gauss(0, self.spread))
        bite = self.rng.expovariate(1 / 0.25) if self.rng.random() < self.bites else 0
        return math.exp(self.level + own + self.rng.gauss(0, 0.75 * self.spread) + bite)


class TrueMemory:
    """What a simulated machine really uses. It shares no code and no constant with `footprint`."""

    pools = 1.0

    def __init__(self, context, rng):
        self.context, u = context, rng.uniform
        self.image = context.job.imgsz**2 * u(280, 560) * (context.parameters / 2.6e6) ** u(0.5, 0.75)
        self.full_precision, self.fragmentation = u(1.6, 2.0), u(1.0, 1.04)
        self.weights, self.driver = context.parameters * u(16, 28), u(300, 600) * MIB
        self.process = (u(1.5, 3) if context.machine.gpus else u(0.6, 1)) * GIB
        self.worker, self.hoarding, self.pinning = u(40, 150) * MIB, u(1.05, 1.3), (u(0.8, 1.6), u(0, 0.3))

    def model(self, s):
        activations = self.image * s.rank_batch**self.fragmentation * (self.pools if "graph" in s.accelerations else 1)
        return self.weights + activations * (self.full_precision if s.amp == "off" else 1)

    def _queues(self, s, most, overlap=1.0):
        """With at most so many batches from each worker, and so much overlap between the two pools' peaks."""
        batch = 3 * self.context.job.imgsz**2 * s.rank_batch
        val_workers, val_batch = s.val_pool("detect")
        if s.val_workers is None:
            val_workers = min(val_workers, self.context.machine.cpu.logical // max(1, len(self.context.machine.gpus)))
        train = s.workers and s.workers * min(most, s.prefetch or 4) + 1
        val = val_workers * min(most / 2, s.prefetch or 2) * val_batch / s.rank_batch * 0.85
        return s.ranks * batch * (max(train, val) + overlap * min(train, val))

    def trial(self, s):
        """The RAM that a trial shows."""
        on_the_host = self.model(s) * (self.hoarding if s.allocator == "glibc" else 1) * (s.kind == "cpu")
        return s.ranks * (self.process + on_the_host + s.workers * self.worker)

    def shares(self, s):
        """Of what is free of each resource, under the failure that its lack causes."""
        data, machine = self.context.data, self.context.machine
        held = data.images if s.cache == "ram" else max(1, s.workers) * min(1000, 8 * s.rank_batch)
        images = s.ranks * held * 2.25 * self.context.job.imgsz**2
        ram = self.trial(s) + 2 * s.ranks * s.workers * self.worker + images + self._queues(s, 4)
        disk = data.images * (3 * data.mean_pixels * (s.cache == "disk") + 0.6 * self.context.job.imgsz**2 * s.staged)
        return {
            "gpu_oom": (self.model(s) + self.driver) / machine.gpus[0].free_bytes if s.kind == "cuda" else 0,
            "shm": self._queues(s, *self.pinning if s.kind == "cuda" else [4]) / machine.shm.free_bytes,
            # Ultralytics turns a RAM cache off unless twice its size is free.
            "host_oom": max(ram, 1.7 * images / s.ranks * (s.cache == "ram")) / machine.memory.available_bytes,
            "disk_full": disk / self.context.storage.free_bytes,
        }


def _slowest(seconds, overlap):
    """The sum for an overlap of 1, and nearer to the largest as it grows."""
    return sum(part**overlap for part in seconds) ** (1 / overlap)


def lengthening(request):
    """The seconds that a window longer than the default adds, with its warm-up. Its noise is left as it is."""
    return 1.2 * max(0.0, request.window_seconds - Options.window)


class Synthetic:
    def __init__(self, seed, noise_seed=0, context=None):
        rng = random.Random(seed)
        self.context = context or random_context(rng)
        self.noise = Noise(random.Random(f"{seed} {noise_seed}"))
        gpu, pixels, u = bool(self.context.machine.gpus), self.context.job.imgsz**2, rng.uniform
        self.image = pixels * (u(1.5e-9, 9e-9) if gpu else u(4e-7, 1.2e-6)) * (self.context.parameters / 2.6e6) ** 0.7
        self.step = u(0.015, 0.06)
        self.serial, self.exchange = u(0.05, 0.35), u(0.01, 0.12)
        self.augment, self.decode = pixels * u(1.5e-8, 5e-8), self.context.data.decode_seconds * u(0.7, 1.3)
        self.memory = TrueMemory(self.context, random.Random(u(0.7, 1.4)))
        self.effects = {
            ("amp", "fp16"): u(1.0, 1.9),
            ("amp", "bf16"): u(0.95, 1.9),
            ("channels_last", True): u(0.95, 1.35),
            ("channels_last", False): u(0.8, 1.05),
            ("allocator", "glibc"): u(0.98, 1.25),
            ("allocator", "expandable"): u(0.98, 1.01),
            ("cudnn_benchmark", True): u(0.98, 1.06),
        }
        # A GPU computes while Python queues its next kernels, and its first step takes seconds.
        self.overlap, self.start = (u(1, 4), u(5, 15)) if gpu else (1, 4)
        self.rebuilding = {"nothing": 0.02, "loader": u(0.1, 0.3), "model": u(0.2, 0.4), "process": 1}  # of a start
        self.replaying, self.memory.pools = (
            u(0.05, 0.5),
            u(1.1, 1.6),
        )  # with graphs: of a step's launches; of its memory
        # The share of augmenting that `augment` leaves to a worker, and what it adds to YOLO11n's step.
        self.labelling, self.rendering, self.validating = u(0.15, 0.4), u(0.05, 0.3), u(0.5, 1) if gpu else u(0.85, 1)
        self._processes, self._trials = Processes(self.context), []

    def failure(self, s):
        """What a trial meets. It trains on a sample, so it cannot meet what only the whole dataset brings."""
        trial = {"host_oom": self.memory.trial(s) / self.context.machine.memory.available_bytes, "disk_full": 0}
        return next((status for status, share in (self.memory.shares(s) | trial).items() if share > 1), None)

    def fits(self, s, headroom=0.0):
        """The whole job."""
        return max(self.memory.shares(s).values()) <= 1 - headroom

    def packed(self, s):
        """The share of the images that `image_cache` holds."""
        data, decoded = self.context.data, 2.25 * self.context.job.imgsz**2
        in_ram = (
            self.context.machine.memory.available_bytes / 2 if s.staged or data.mean_file_bytes < decoded else math.inf
        )
        return min(1, min(32 * GIB, in_ram) / decoded / data.images) * ("image_cache" in s.accelerations)

    def costs(self, s):
        cpu = self.context.machine.cpu
        speed = math.prod(factor for (knob, value), factor in self.effects.items() if getattr(s, knob) == value)
        in_the_loader = self.effects["allocator", "glibc"] if (s.allocator, s.kind) == ("glibc", "cuda") else 1
        speed, augment = speed / in_the_loader, self.augment / in_the_loader
        threads = (s.threads or cpu.stock_threads) if s.kind == "cpu" else 1
        if s.kind == "cpu":
            speed /= self.serial + (1 - self.serial) / min(threads, 1.15 * cpu.usable_physical / s.ranks)
            speed /= max(1, threads * s.ranks / cpu.usable) ** 1.3
        launching = self.step * (self.replaying if s.kind == "cuda" and "graph" in s.accelerations else 1)
        computing = self.image / speed
        if "augment" in s.accelerations:
            computing, augment = (
                computing * (1 + self.rendering * 2.6e6 / self.context.parameters),
                augment * self.labelling,
            )
        device = _slowest((computing, launching / s.rank_batch), self.overlap)
        device *= (1 + self.exchange * math.log2(s.ranks)) / s.ranks
        load = (
            self.decode
            * (self.context.staged_share * 1.6 if s.staged else 1)
            * {"none": 1, "disk": 0.2, "ram": 0}[s.cache]
            * (1 - 0.97 * self.packed(s))
        )
        return Costs(device, 0.0, device * threads * s.ranks + (0 if s.workers else load + augment), load, augment)

    def per_image(self, s):
        costs, cores = self.costs(s), self.context.machine.cpu.usable
        if not s.workers:
            return costs.device + costs.loader / s.ranks
        limits = (
            costs.device,
            costs.loader / (s.workers * s.ranks),
            (costs.loader + min(costs.trainer_cpu, cores * costs.device)) / cores,
        )
        return _slowest(limits[:2], 16) if limits[2] <= max(limits[:2]) else limits[2]

    def trial(self, s, noise=1.0):
        data, costs, per_image = self.context.data, self.costs(s), self.per_image(s) * noise
        loading = costs.load / min(self.context.machine.cpu.usable, max(1, s.val_pool("detect")[0]) * s.ranks)
        val = (
            data.val_images
            * noise
            * max(0.35 * costs.device * (self.validating if "validation" in s.accelerations else 1), loading)
        )
        val /= s.get("val_every") or 1
        one_off = (
            data.images
            * self.decode
            * (s.staged or s.cache != "none" or self.packed(s))
            / min(8, self.context.machine.cpu.usable)
        )
        return Trial(
            s,
            "ok",
            max(3, 4 * s.batch * per_image),
            effective=s,
            images_per_second=1 / per_image,
            wait_share=max(0.0, 1 - costs.device * noise / per_image),
            costs=replace(costs, device=costs.device * noise),
            val_seconds=val,
            gap_seconds=0.5,
            epoch_seconds=data.train_images * per_image + val + 0.5,
            setup_seconds=5 + one_off + 150 * s.compile,
            peak_ram_bytes=int(self.memory.trial(s)),
            peak_gpu_bytes=int(self.memory.model(s)) if s.kind == "cuda" else None,
        )

    def measure(self, request):
        """Processes stay alive by yolotune's rules, whichever method asks. Device and loader are never timed apart."""
        s, (process, scope) = request.settings, self._processes.take(request, self._trials)
        start = self.start * self.rebuilding[scope] + 150 * s.compile * (scope == "process")
        trial = (
            Trial(s, status, 1.0) if (status := self.failure(s)) else self.trial(s, self.noise.draw(process, start + 3))
        )
        seconds = start + trial.wall_seconds + lengthening(request)
        trial = replace(trial, wall_seconds=seconds, start_seconds=start, rebuilt=scope)
        if trial.wall_seconds > request.limit_seconds:
            trial = Trial(s, "budget", max(0.0, request.limit_seconds))
        self._trials.append(trial := replace(trial, purpose=request.purpose))
        self._processes.ended(process, trial)
        return trial


class Flat(Synthetic):
    """Every setting is equally fast, so any win is false."""

    def failure(self, s):
        return None

    def trial(self, s, noise=1.0):
        same = Settings(workers=1, batch=self.context.job.arg("batch"), device=s.device)
        trial = super().trial(same, noise)
        return replace(trial, requested=s, effective=s, wall_seconds=3.0, peak_ram_bytes=None, peak_gpu_bytes=None)
