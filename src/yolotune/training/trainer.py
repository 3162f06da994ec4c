"""The one subclass of Ultralytics' trainer, and the points at which hooks wrap it."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

Plain = Callable[..., Any]
"""The rest of the chain: the later hooks, and then the trainer's own method."""
_STOCK_ARGUMENTS: dict[str, dict[str, Any]] = {
    "get_dataloader": {"dataset_path": None, "batch_size": 16, "rank": 0, "mode": "train"},
    "build_dataset": {"img_path": None, "mode": "train", "batch": None},
}


class Hook:
    """Override what you need. The methods with a `plain` are named after the trainer's, and wrap them."""

    def created(self, trainer: Any) -> None:
        """The trainer's constructor has returned."""

    def before_callbacks(self, trainer: Any, event: str) -> None:
        """An Ultralytics event, before the user's callbacks get it."""

    def after_callbacks(self, trainer: Any, event: str) -> None:
        """The same, after them."""

    def check_resume(self, trainer: Any, plain: Plain, overrides: Any) -> Any:
        return plain(overrides)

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

    def optimizer_step(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def validate(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def save_model(self, trainer: Any, plain: Plain) -> Any:
        return plain()

    def final_eval(self, trainer: Any, plain: Plain) -> Any:
        return plain()


def load_class(code: str) -> Any:
    module, _, name = code.partition(":")
    return getattr(importlib.import_module(module), name)


def hooked(base: Any, hooks: Sequence[Hook]) -> Any:
    """A subclass of `base`, which may be the user's own trainer. The first hook is the outermost."""

    def through(trainer: Any, point: str, plain: Plain) -> Plain:
        for hook in reversed(hooks):
            if getattr(type(hook), point) is not getattr(Hook, point):
                plain = functools.partial(getattr(hook, point), trainer, plain)
        return plain

    def as_called(trainer: Any, point: str, method: Plain, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Hooks see Ultralytics' own arguments. The user's method may have more, or fewer, and is called as it was."""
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
                hook.created(self)

        def run_callbacks(self, event: str, *more: Any, **options: Any) -> None:
            for hook in hooks:
                hook.before_callbacks(self, event)
            super().run_callbacks(event, *more, **options)
            for hook in reversed(hooks):
                hook.after_callbacks(self, event)

        def check_resume(self, overrides: Any) -> Any:
            return through(self, "check_resume", super().check_resume)(overrides)

        def _setup_ddp(self, *more: Any, **options: Any) -> Any:
            return through(self, "setup_ddp", functools.partial(super()._setup_ddp, *more, **options))()

        def _setup_train(self, *more: Any, **options: Any) -> Any:
            return through(self, "setup_train", functools.partial(super()._setup_train, *more, **options))()

        def get_dataloader(self, *args: Any, **options: Any) -> Any:
            return as_called(self, "get_dataloader", super().get_dataloader, args, options)

        def build_dataset(self, *args: Any, **options: Any) -> Any:
            return as_called(self, "build_dataset", super().build_dataset, args, options)

        def build_optimizer(self, *args: Any, **options: Any) -> Any:
            return through(self, "build_optimizer", super().build_optimizer)(*args, **options)

        def preprocess_batch(self, batch: Any, *more: Any, **options: Any) -> Any:
            method = super().preprocess_batch
            return through(self, "preprocess_batch", lambda batch: method(batch, *more, **options))(batch)

        def optimizer_step(self, *more: Any, **options: Any) -> Any:
            return through(self, "optimizer_step", functools.partial(super().optimizer_step, *more, **options))()

        def validate(self, *more: Any, **options: Any) -> Any:
            return through(self, "validate", functools.partial(super().validate, *more, **options))()

        def save_model(self, *more: Any, **options: Any) -> Any:
            return through(self, "save_model", functools.partial(super().save_model, *more, **options))()

        def final_eval(self, *more: Any, **options: Any) -> Any:
            return through(self, "final_eval", functools.partial(super().final_eval, *more, **options))()

    Trainer.__name__ = base.__name__  # which scripts and trackers show
    return Trainer
