"""The accelerations that keep a GPU busy, by taking Python and its waits out of a training step.

Their speeds and sizes are estimates: none has been run on a GPU.
"""

from yolotune.cost import priors
from yolotune.domain.job import Context
from yolotune.domain.settings import Settings
from yolotune.knobs.declaration import Acceleration

_CODE = "yolotune.training.accelerations"
_LAUNCHING_LEFT = 0.15  # of Python's time for a step, once it is replayed
_BESIDE_THE_POOL = 0.3  # of the activations: the graphs' inputs and outputs, and gaps that nothing else can use
_GRADIENT_BYTES = 4  # for each weight: the permanent gradient, beside the one that a backward pass computes


def _on_cuda(context: Context, settings: Settings) -> bool:
    """On a CPU they run when a plan lists them, and gain nothing."""
    return settings.kind == "cuda"


def _untried(context: Context, settings: Settings) -> str | None:
    return (
        "This release's graph, loss and optimizer accelerations have been tested on CPUs only, and not yet on a GPU. "
        "Each is checked against plain Ultralytics at the start of every run, and `yolotune verify` checks the plan."
        if _on_cuda(context, settings)
        else None
    )


def _graph_speed(context: Context, settings: Settings) -> float:
    replays = _on_cuda(context, settings) and not settings.compile
    return (
        priors.batch_speed(context, settings, _LAUNCHING_LEFT) / priors.batch_speed(context, settings) if replays else 1
    )


GRAPH = Acceleration(
    "graph",
    f"{_CODE}.graph:Graph",
    offered=lambda c, s: _on_cuda(c, s) and not s.compile,
    speed=_graph_speed,
    device_bytes=lambda c, s: (
        _BESIDE_THE_POOL * s.rank_batch * priors.activation_bytes(c, s) + _GRADIENT_BYTES * c.parameters
    ),
    note=_untried,
    bypasses_autograd=True,
)
LOSS = Acceleration("loss", f"{_CODE}.loss:Loss", offered=_on_cuda, speed=lambda c, s: 1.03, note=_untried)
OPTIMIZER = Acceleration(
    "optimizer", f"{_CODE}.optimizer:Optimizer", offered=_on_cuda, speed=lambda c, s: 1.02, note=_untried
)
