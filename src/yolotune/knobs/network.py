"""Declares the knobs for how the network is computed: precision, memory layout and the choice of kernels.

The CPU speeds were fitted to the recorded trials in `benchmarks/grids/coco.jsonl`. The GPU speeds are guesses.
"""

from yolotune.domain.job import Context, Job
from yolotune.domain.options import Options
from yolotune.domain.settings import Settings
from yolotune.knobs.costs.priors import gain_seen_on_x86
from yolotune.knobs.declaration import ANY_CAUSE, FP16, FP32, ROUNDED, Argument, Cost, FailureContext, Knob, always

_MODEL, _PROCESS = "yolotune.training.appliers.model", "yolotune.training.appliers.process"
_COMPILE_SECONDS = {"cpu": 250.0, "mps": 250.0, "cuda": 120.0}  # measured once on two cores; the others are guesses
_NOT_REPEATABLE = "Two runs with one seed no longer give the same weights."


def amp_speed(context: Context, settings: Settings) -> float:
    return (
        1.0 if settings.amp == "off" else gain_seen_on_x86(context, settings, 1.5 if settings.kind == "cpu" else 1.35)
    )


def possible_precisions(context: Context, settings: Settings, options: Options) -> list[str]:
    gpus = context.gpus(settings.devices)
    fp16 = bool(gpus) and all(gpu.fp16 for gpu in gpus)
    bf16 = all(gpu.bf16 for gpu in gpus) if gpus else settings.kind == "cpu" and bool(context.machine.cpu.bf16)
    return [
        "off",
        *["fp16"] * fp16,
        *["bf16"] * (bf16 and (options.allows("bf16") or _asks_for_bf16(context.job))),
    ]


def _precisions(context: Context, settings: Settings, options: Options) -> list[str]:
    # Full precision is the usual fix for a late NaN, which no trial can see. So keep it if the user asked for it.
    return ["off"] if context.job.asks_for_fp32 else possible_precisions(context, settings, options)


def _asks_for_bf16(job: Job) -> bool:
    return str(job.arg("amp")).lower() == "bf16"


def _write_amp(settings: Settings, job: Job) -> bool | str:
    if settings.kind == "cuda" and settings.amp == "bf16" and _asks_for_bf16(job):
        return "bf16"
    return settings.kind == "cuda" and settings.amp == "fp16"


def _read_amp(value: object, settings: Settings) -> str:
    if (word := str(value).lower()) in {"true", "fp16"}:  # without CUDA, mixed precision can only come from the plan
        return "fp16" if settings.kind == "cuda" else settings.amp
    return "bf16" if word == "bf16" else "off"


def _other_precisions(failure: FailureContext) -> list[str]:
    """Return the precisions to try after a failure. Half precision saves GPU memory; full precision fixes the rest."""
    others = [value for value in reversed(failure.values) if value != failure.now]
    return [value for value in others if (value if failure.cause == "gpu_oom" else failure.now) != "off"]


def _layouts(context: Context, settings: Settings, options: Options) -> list[bool | None]:
    """Return the memory layouts to try: Ultralytics' own choice, and the other one."""
    if settings.kind == "cuda" and "channels_last" in context.software.features:
        is_off = context.machine.system == "Windows" or "channels_last_on_request" in context.software.features
        return [None, is_off]
    return [None, True] if settings.kind != "mps" and options.allows("channels_last") else [None]


AMP = Knob(
    "amp",
    "device",
    "model",
    f"{_MODEL}:Amp",
    _precisions,
    argument=Argument(_write_amp, _read_amp),
    stock=lambda c, s: s.amp == "off" or bool(_write_amp(s, c.job)),
    per_device=True,
    cost=Cost(device=amp_speed, spread=0.1),
    relieves={"bad_loss": 1, "gpu_oom": 2, ANY_CAUSE: 7},
    lighter=_other_precisions,
    learning=lambda c, s: "The network's arithmetic is rounded differently.",
    words=lambda s: "full precision" if s.amp == "off" else f"mixed precision ({s.amp})",
)

CHANNELS_LAST = Knob(
    "channels_last",
    "device",
    "model",
    f"{_MODEL}:Layout",
    _layouts,
    level="rounding",
    untimed=lambda c, s: True if s.kind == "cpu" and c.machine.is_x86 and not s.compile else s.channels_last,
    learning=lambda c, s: ROUNDED,
    argument=Argument(lambda s, job: s.channels_last if s.kind == "cuda" else None),
    stock=lambda c, s: s.channels_last is None or (s.kind == "cuda" and "channels_last" in c.software.features),
    per_device=True,
    cost=Cost(
        device=lambda c, s: gain_seen_on_x86(c, s, {None: 1.0, True: 1.2, False: 0.9}[s.channels_last]), spread=0.06
    ),
    relieves={"bad_loss": 3, ANY_CAUSE: 4},
    rounding=lambda s: FP16 if s.kind == "cuda" else FP32,  # cuDNN picks other TF32 kernels
    words=lambda s: f"channels-last memory layout{'' if s.channels_last else ' off'}",
)

COMPILE = Knob(
    "compile",
    "device",
    "process",
    f"{_MODEL}:Compile",
    lambda c, s, o: [True] if c.job.arg("compile") else [False, True],
    argument=Argument(lambda s, job: s.compile, lambda value, s: bool(value), always=False),
    stock=always,
    cost=Cost(
        device=lambda c, s: 1.15 if s.compile and s.kind == "cuda" else 1.0,
        spread=0.06,
        setup_seconds=lambda c, s: _COMPILE_SECONDS[s.kind] * s.compile,
    ),
    relieves={ANY_CAUSE: 1, "bad_loss": 2},
    learning=lambda c, s: "Each epoch's last, partial batch is dropped.",
    words=lambda s: "torch.compile" if s.compile else "no torch.compile",
)

CUDNN_BENCHMARK = Knob(
    "cudnn_benchmark",
    "device",
    "process",  # torch keeps the kernel that it first chose for a shape
    f"{_PROCESS}:CudnnBenchmark",
    lambda c, s, o: [False, True] if s.kind == "cuda" and not s.deterministic else [False],
    level="rounding",
    follows=lambda c, s, moved: s.cudnn_benchmark and not (s.deterministic and moved == "deterministic"),
    learning=lambda c, s: _NOT_REPEATABLE,
    cost=Cost(device=lambda c, s: 1.03 if s.cudnn_benchmark else 1.0, spread=0.04),
    relieves={},
    rounding=lambda s: FP16,  # other TF32 kernels, which keep as many bits as fp16
    words=lambda s: "cuDNN times its kernels and takes the fastest",
)

TF32 = Knob(
    "tf32",
    "device",
    "nothing",
    f"{_PROCESS}:Tf32",
    lambda c, s, o: [False, True] if s.amp == "off" and any(gpu.bf16 for gpu in c.gpus(s.devices)) else [False],
    cost=Cost(device=lambda c, s: 1.02 if s.tf32 else 1.0, spread=0.02),
    relieves={},
    learning=lambda c, s: "Matrix products keep 10 bits of mantissa, as convolutions already do.",
    rounding=lambda s: FP16,
    words=lambda s: "TF32 matrix products",
)

DETERMINISTIC = Knob(
    "deterministic",
    "device",
    "model",
    f"{_PROCESS}:Deterministic",
    lambda c, s, o: [True, False] if o.nondeterministic and s.kind == "cuda" else [c.job.arg("deterministic")],
    argument=Argument(lambda s, job: s.deterministic, always=False),
    stock=always,
    cost=Cost(device=lambda c, s: 1.0 if s.deterministic else 1.05, spread=0.04),
    relieves={},
    learning=lambda c, s: _NOT_REPEATABLE,
)
