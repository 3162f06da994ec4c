"""Seeded, simulated machines that provide `measure`. Their laws are drawn at random, and are not the rate model's."""

import math
import random
from dataclasses import dataclass, replace

from yolotune.cost import footprint
from yolotune.domain.job import Context, Dataset, Job
from yolotune.domain.machine import Cpu, Gpu, Machine, Memory, Shm, Software, Storage
from yolotune.domain.settings import Settings
from yolotune.domain.trial import Costs, Trial
from yolotune.domain.units import GIB, MIB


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
    """Each process differs, the machine drifts, and now and then a neighbour takes a large bite."""

    rng: random.Random
    spread: float = 0.04
    drift: float = 0.01
    bites: float = 0.03
    level: float = 0.0

    def draw(self):
        self.level += self.rng.gauss(0, self.drift)
        bite = self.rng.expovariate(1 / 0.25) if self.rng.random() < self.bites else 0
        return math.exp(self.level + self.rng.gauss(0, self.spread) + bite)


def _slowest(seconds, overlap):
    """The sum for an overlap of 1, and nearer to the largest as it grows."""
    return sum(part**overlap for part in seconds) ** (1 / overlap)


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
        self.appetite = u(0.7, 1.4)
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

    def gpu_bytes(self, s):
        return int(self.appetite * footprint.project(self.context, s).gpu_bytes)

    def failure(self, s):
        machine, need = self.context.machine, footprint.project(self.context, s)
        if s.kind == "cuda" and self.gpu_bytes(s) > machine.gpus[0].free_bytes:
            return "gpu_oom"
        return "shm" if 0.8 * need.shm_bytes > machine.shm.free_bytes else None

    def stable(self, s):
        """It runs, and leaves the default headroom of this machine's true GPU memory and of everything else."""
        peak = Trial(
            s, "ok", 0, peak_gpu_bytes=self.gpu_bytes(s) - footprint.CUDA_CONTEXT if s.kind == "cuda" else None
        )
        return not self.failure(s) and not footprint.misfit(self.context, s, 0.15, [peak])

    def costs(self, s):
        cpu = self.context.machine.cpu
        speed = math.prod(factor for (knob, value), factor in self.effects.items() if getattr(s, knob) == value)
        threads = (s.threads or cpu.stock_threads) if s.kind == "cpu" else 1
        if s.kind == "cpu":
            speed /= self.serial + (1 - self.serial) / min(threads, 1.15 * cpu.usable_physical / s.ranks)
            speed /= max(1, threads * s.ranks / cpu.usable) ** 1.3
        device = _slowest((self.image / speed, self.step / s.rank_batch), self.overlap)
        device *= (1 + self.exchange * math.log2(s.ranks)) / s.ranks
        load = (
            self.decode
            * (self.context.staged_share * 1.6 if s.staged else 1)
            * {"none": 1, "disk": 0.2, "ram": 0}[s.cache]
        )
        return Costs(
            device, 0.0, device * threads * s.ranks + (0 if s.workers else load + self.augment), load, self.augment
        )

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
        val = data.val_images * noise * max(0.35 * costs.device, loading)
        one_off = (
            data.images
            * self.decode
            * ((s.cache != "none" and not s.staged) + s.staged)
            / min(8, self.context.machine.cpu.usable)
        )
        return Trial(
            s,
            "ok",
            self.start + max(3, 5 * s.batch * per_image),
            effective=s,
            images_per_second=1 / per_image,
            wait_share=max(0.0, 1 - costs.device * noise / per_image),
            costs=replace(costs, device=costs.device * noise),
            val_seconds=val,
            gap_seconds=0.5,
            epoch_seconds=data.train_images * per_image + val + 0.5,
            setup_seconds=5 + one_off + 150 * s.compile,
            peak_gpu_bytes=self.gpu_bytes(s) - footprint.CUDA_CONTEXT if s.kind == "cuda" else None,
        )

    def measure(self, request):
        s = request.settings
        trial = Trial(s, status, 5.0) if (status := self.failure(s)) else self.trial(s, self.noise.draw())
        if trial.wall_seconds > request.limit_seconds:
            trial = Trial(s, "budget", max(0.0, request.limit_seconds))
        return replace(trial, purpose=request.purpose)


class Flat(Synthetic):
    """Every setting is equally fast, so any win is false."""

    def failure(self, s):
        return None

    def trial(self, s, noise=1.0):
        same = Settings(workers=1, batch=self.context.job.arg("batch"), device=s.device)
        trial = super().trial(same, noise)
        return replace(trial, requested=s, effective=s, wall_seconds=6.0, peak_gpu_bytes=None)
