"""Hooks, and the subclass of Ultralytics' trainer that calls them."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from yolotune.domain.errors import YolotuneError

Plain = Callable[..., Any]
"""The rest of the chain: the later hooks, and then the trainer's own method."""
TRIAL_MARK = "_yolotune_trial"
# Hooks see no arguments of these methods. Each point is named as its method, without a leading underscore.
_WITHOUT_ARGUMENTS = (
    "_do_train", "_setup_ddp", "_setup_train", "optimizer_step", "validate", "save_model", "final_eval",
    "_handle_nan_recovery", "_close_dataloader_mosaic", "save_metrics",
)  # fmt: skip
_STOCK_ARGUMENTS: dict[str, dict[str, Any]] = {
    "get_dataloader": {"dataset_path": None, "batch_size": 16, "rank": 0, "mode": "train"},
    "build_dataset": {"img_path": None, "mode": "train", "batch": None},
}


class CaptureFailed(Exception):
    """A CUDA graph capture failed although it had passed our checks. CUDA is no longer safe to use in this process."""

    @classmethod
    def behind(cls, error: BaseException | None) -> "CaptureFailed | None":
        """Find the failed capture in an error's chain, if any. Cleaning up after one may raise further errors."""
        while error is not None and not isinstance(error, cls):
            error = error.__context__
        return error


class Hook:
    """The base class for everything that changes or watches training: knobs, accelerations, trials and run records.

    Override what you need. A method with a `plain` wraps the trainer's method of the same name.
    """

    dispensable = False
    """True if training is correct without this hook. It is then dropped after an error in its own code."""

    def wraps(self, point: str) -> bool:
        return getattr(type(self), point) is not getattr(Hook, point)

    def give_up(self, error: Exception) -> None:
        """React to being dropped because of `error`."""

    def without(self, point: str, plain: Plain) -> Plain:
        """Return what runs at `point` once this hook has been dropped."""
        return plain

    def created(self, trainer: Any) -> None:
        """Run after the trainer's constructor has returned."""

    def before_callbacks(self, trainer: Any, event: str) -> None:
        """Handle an Ultralytics event before the user's callbacks get it."""

    def after_callbacks(self, trainer: Any, event: str) -> None:
        """Handle an Ultralytics event after the user's callbacks."""

    def check_resume(self, trainer: Any, plain: Plain, overrides: Any) -> Any:
        return plain(overrides)

    def do_train(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def setup_ddp(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def setup_train(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def get_dataloader(self, trainer: Any, plain: Plain, path: Any, batch: int, rank: int, mode: str) -> Any:
        return plain(path, batch, rank, mode)

    def build_dataset(self, trainer: Any, plain: Plain, path: Any, mode: str, batch: int | None) -> Any:
        return plain(path, mode, batch)

    def build_optimizer(self, trainer: Any, plain: Plain, *args: Any, **options: Any) -> Any:
        return plain(*args, **options)

    def preprocess_batch(self, trainer: Any, plain: Plain, batch: Any) -> Any:
        return plain(batch)

    # Ultralytics' loop has no method for the next three. The guard calls them, for accelerations only.

    def forward(self, trainer: Any, plain: Plain, inputs: Any) -> Any:
        """Wrap the model's call. `inputs` is the batch, or its images where the loss is a separate call."""
        return plain(inputs)

    def loss(self, trainer: Any, plain: Plain, batch: Any, predictions: Any = None) -> Any:
        """Wrap the model's `loss`. Without predictions, that runs the network first."""
        return plain(batch, predictions)

    def before_backward(self, trainer: Any) -> None:
        """Run after the trainer has recorded the step's losses, and before the backward pass."""

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def validate(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def handle_nan_recovery(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def close_dataloader_mosaic(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def save_metrics(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def final_eval(self, trainer: Any, plain: Plain) -> Any:
        return plain()


def _call(hook: Hook, point: str, trainer: Any, plain: Plain, /, *args: Any, **options: Any) -> Any:
    return getattr(hook, point)(trainer, plain, *args, **options)


def chain(hooks: Sequence[Hook], point: str, trainer: Any, plain: Plain, call: Plain = _call) -> Plain:
    """Return `plain` wrapped in each hook that overrides the point. The first hook is the outermost."""
    for hook in reversed(hooks):
        if hook.wraps(point):
            plain = functools.partial(call, hook, point, trainer, plain)
    return plain


def is_trial(trainer: Any) -> bool:
    """Return whether the trainer belongs to a trial or to `verify`, rather than to the real job."""
    return hasattr(trainer, TRIAL_MARK)


def load_class(code: str) -> Any:
    module, _, name = code.partition(":")
    return getattr(importlib.import_module(module), name)


class _FaultBarrier:
    """Calls hooks. With `say`, an error in a dispensable hook drops that hook and training goes on."""

    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say, self._dropped = say, list[Hook]()

    def call(self, hook: Hook, point: str, trainer: Any, plain: Plain | None, /, *args: Any, **options: Any) -> Any:
        """Call the hook's method for `point`. `plain` is None at a point that wraps nothing."""
        outcome: list[Any] = []

        def noting(*args: Any, **options: Any) -> Any:
            assert plain
            try:
                outcome.append(plain(*args, **options))
            except Exception as error:
                outcome.append(error)
                raise
            return outcome[-1]

        if not (self._say and hook.dispensable):
            return getattr(hook, point)(trainer, *filter(None, [plain]), *args, **options)
        if hook not in self._dropped:
            try:
                return getattr(hook, point)(trainer, *[noting] * bool(plain), *args, **options)
            except Exception as error:
                if isinstance(error, YolotuneError) or CaptureFailed.behind(error):
                    raise
                if outcome and isinstance(outcome[-1], Exception):
                    raise
                self._dropped.append(hook)
                self._say(f"Training goes on after a fault in yolotune's {type(hook).__name__}: {error!r}.")
                hook.give_up(error)
            if outcome:
                return outcome[-1]
        return hook.without(point, plain)(*args, **options) if plain else None


def hooked(base: Any, hooks: Sequence[Hook], say: Callable[[str], None] | None = None) -> Any:
    """Return a subclass of `base` (maybe the user's trainer) that calls the hooks, the first one outermost."""
    barrier = _FaultBarrier(say)

    def through(trainer: Any, point: str, plain: Plain) -> Plain:
        return chain(hooks, point, trainer, plain, barrier.call)

    def wrapped(name: str) -> Plain:
        def method(self: Any, *args: Any, **options: Any) -> Any:
            own = functools.partial(getattr(super(Trainer, self), name), *args, **options)
            return through(self, name.removeprefix("_"), own)()

        return method

    def with_own_arguments(
        trainer: Any, point: str, method: Plain, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Call the hooks with Ultralytics' standard arguments, and `method` with the arguments that it was given.

        A user's method may take more or fewer than the standard ones.
        """
        stock = _STOCK_ARGUMENTS[point]
        seen = {name: options.get(name, default) for name, default in stock.items()} | dict(
            zip(stock, args, strict=False)
        )

        def plain(*values: Any) -> Any:
            now = dict(zip(stock, values, strict=True))
            by_name = {name: now[name] for name in [*stock][len(args) :] if name in options or now[name] != seen[name]}
            return method(*values[: len(args)], *args[len(stock) :], **options | by_name)

        return through(trainer, point, plain)(*seen.values())

    class Trainer(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            for hook in hooks:
                barrier.call(hook, "created", self, None)

        def run_callbacks(self, event: str, *more: Any, **options: Any) -> None:
            for hook in hooks:
                barrier.call(hook, "before_callbacks", self, None, event)
            super().run_callbacks(event, *more, **options)
            for hook in reversed(hooks):
                barrier.call(hook, "after_callbacks", self, None, event)

        def check_resume(self, overrides: Any) -> Any:
            return through(self, "check_resume", super().check_resume)(overrides)

        def get_dataloader(self, *args: Any, **options: Any) -> Any:
            return with_own_arguments(self, "get_dataloader", super().get_dataloader, args, options)

        def build_dataset(self, *args: Any, **options: Any) -> Any:
            return with_own_arguments(self, "build_dataset", super().build_dataset, args, options)

        def build_optimizer(self, *args: Any, **options: Any) -> Any:
            return through(self, "build_optimizer", super().build_optimizer)(*args, **options)

        def preprocess_batch(self, batch: Any, *more: Any, **options: Any) -> Any:
            method = super().preprocess_batch
            return through(self, "preprocess_batch", lambda batch: method(batch, *more, **options))(batch)

    for name in _WITHOUT_ARGUMENTS:
        setattr(Trainer, name, wrapped(name))
    Trainer.__name__ = base.__name__  # scripts and trackers show this name
    return Trainer
