"""Where Ultralytics scans a dataset's images and labels, when its own `*.cache` file is missing or outdated."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from ultralytics.data import dataset as datasets
from ultralytics.utils import checks

from yolotune.training.seams import diverted, with_globals
from yolotune.training.usercode.dependencies import Code, Dependencies

Job = tuple[Any, ...]
"""The arguments of the scan of one image."""
Check = Callable[[Job], Any]


def files_in(job: Job) -> tuple[str, ...]:
    """Return the image's path, and then its label's if it has one."""
    return (job[0][0],) if isinstance(job[0], tuple | list) else job[:2]


class NeedsAPlugin(BaseException):
    """Pillow cannot open an image, so Ultralytics would install a decoder. Its scan catches every `Exception`."""


def refuse_plugins() -> None:
    """Make this process raise `NeedsAPlugin`. Call it only in a helper: several must not run pip at once."""

    def refuse(*args: Any, **options: Any) -> None:
        raise NeedsAPlugin

    checks.check_requirements = refuse


def split_of(dataset: Any) -> str:
    """Return a name for the dataset's split that is the same from any working folder."""
    paths = getattr(dataset, "img_path", None) or dataset.root
    return repr([os.path.realpath(each) for each in (paths if isinstance(paths, list) else [paths])])


def has_a_message(result: Any) -> bool:
    return bool(result[-1])


def threads() -> int:
    return int(datasets.NUM_THREADS)


def plainly(check: Check, jobs: list[Job]) -> Iterator[Any]:
    with datasets.ThreadPool(threads()) as pool:
        yield from pool.imap(check, jobs)


@contextlib.contextmanager
def mapped_by(
    ours: Callable[[Any, Check, list[Job]], Iterator[Any]], refused: Callable[[Any, str], None]
) -> Iterator[None]:
    """Inside the block, `ours` takes the place of the scan's threads. The counts and warnings stay Ultralytics' own."""

    def scan(plain: Any, dataset: Any, *args: Any, **options: Any) -> Any:
        if reason := Dependencies(lambda: [Code(dataset, [plain.__name__])]).reason():
            refused(dataset, reason)
            return plain(dataset, *args, **options)
        with contextlib.ExitStack() as running:

            def imap(func: Check, iterable: Iterable[Job]) -> Iterator[Any]:
                return running.enter_context(contextlib.closing(ours(dataset, func, list(iterable))))  # type: ignore[type-var]

            pool = contextlib.nullcontext(SimpleNamespace(imap=imap))
            return with_globals(plain, ThreadPool=lambda count: pool)(dataset, *args, **options)

    with (
        diverted(datasets.YOLODataset, "cache_labels", scan),
        diverted(datasets.ClassificationDataset, "verify_images", scan),
    ):
        yield
