"""The accelerations that keep a GPU busy, by taking Python and its waits out of a training step.

Their speeds and sizes are estimates. On a CPU they run when a plan lists them, and gain nothing.
"""

from yolotune.cost import priors
from yolotune.domain.job import DENSE_TASKS, Context
from yolotune.domain.settings import Settings
from yolotune.knobs.declaration import ROUNDED, Acceleration, on_cuda

_CODE = "yolotune.training.accelerations"
_LAUNCHING_LEFT = 0.15  # of Python's time for a step, once it is replayed
_BESIDE_THE_POOL = 0.3  # of the activations: the graphs' inputs and outputs, and gaps that nothing else can use
_GRADIENT_BYTES = 4  # for each weight: the permanent gradient, beside the one that a backward pass computes


def _graph_speed(context: Context, settings: Settings) -> float:
    replays = on_cuda(context, settings) and not settings.compile
    return (
        priors.batch_speed(context, settings, _LAUNCHING_LEFT) / priors.batch_speed(context, settings) if replays else 1
    )


GRAPH = Acceleration(
    "graph",
    f"{_CODE}.graph:Graph",
    offered=lambda c, s: on_cuda(c, s) and not s.compile,
    speed=_graph_speed,
    device_bytes=lambda c, s: (
        _BESIDE_THE_POOL * s.rank_batch * priors.activation_bytes(c, s) + _GRADIENT_BYTES * c.parameters
    ),
    learning=ROUNDED,
    needs={"compile": False},
    can_end_the_process=True,
    bypasses_autograd=True,
)
LOSS = Acceleration(
    "loss",
    f"{_CODE}.loss:Loss",
    offered=lambda c, s: on_cuda(c, s) and c.job.task not in DENSE_TASKS,
    speed=lambda c, s: 1.03,
    learning=ROUNDED,
)
OPTIMIZER = Acceleration(
    "optimizer",
    f"{_CODE}.optimizer:Optimizer",
    offered=on_cuda,
    speed=lambda c, s: 1.02,
    learning=ROUNDED,
)
