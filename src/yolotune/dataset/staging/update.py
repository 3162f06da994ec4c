"""Replaces a copy's outdated images and labels. Each file is recorded as ours before it is moved to its final name."""

import itertools
import os
import shutil
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from yolotune.dataset import listing
from yolotune.dataset.layout import DEPTH
from yolotune.dataset.staging import maps, resize, source
from yolotune.dataset.staging.changes import OUTDATED, Changes
from yolotune.dataset.staging.folder import label_of, labels_of
from yolotune.domain.errors import InputError
from yolotune.domain.units import size
from yolotune.store.manifest import Image, Written

_MEASURED = 32  # how many images are compared before and after JPEG encoding
_BLOCK = 4096  # bytes of disk that a label, or the last block of an image, is assumed to take


@dataclass(frozen=True)
class _Copied:
    image: Image
    files: dict[str, tuple[int, Written]] = field(default_factory=dict)
    """For each name in the copy, the incoming file's number and fingerprint."""
    squared_error: float | None = None
    problem: str | None = None


class Update:
    def __init__(self, changes: Changes, threads: int) -> None:
        self._changes, self._folder, self._manifest = changes, changes.folder, changes.manifest
        self._threads, self._total = threads, changes.count("wanted WHERE NOT current")
        self._unplaced: list[_Copied] = []
        self.written = 0
        self.squared_errors: list[float] = []

    def _encode(self, image: str, measure: bool = False) -> resize.Encoded:
        return resize.encode(image, self._changes.recipe, self._changes.layout.classify, measure)

    def _staged_bytes(self, image: Image) -> int:
        try:
            encoded, layout = self._encode(image.source), self._changes.layout
            label = source.label(image.source, layout) if layout.maps else None
            return len(encoded.content) + len(
                self._label(image.source, image.stem, label, encoded)[1] if label else b""
            )
        except (resize.Unreadable, PermissionError):  # reported when its turn comes
            return 0

    def check_space(self) -> None:
        spread = itertools.islice(self._changes.to_write(), 0, None, max(1, self._total // 8))
        with ThreadPoolExecutor(self._threads) as pool:
            sizes = list(pool.map(self._staged_bytes, list(spread)[: max(1, min(8, self._total // 64))]))
        replaced = (
            f"SELECT total(size + {_BLOCK}) FROM written WHERE path IN (SELECT target FROM images WHERE {OUTDATED})"
        )
        need = 1.1 * self._total * (fmean(sizes or [0]) + _BLOCK) - self._manifest.db.execute(replaced).fetchone()[0]
        if need > (free := shutil.disk_usage(self._folder.root).free):
            raise InputError(
                f"The copy needs about {size(need)} and {self._folder.root} has {size(free)} free.",
                "Choose a larger disk.",
            )

    def remove_outdated(self) -> None:
        """Delete outdated images and labels, and Ultralytics' caches of them.

        Older Ultralytics releases would not notice a label that changed but kept its size.
        """
        folder, classify = self._folder, self._changes.layout.classify
        caches, emptied = set(), set()
        for image in itertools.chain(self._manifest.images(), self._changes.to_write()):
            homes = (
                [image.stem.partition(os.sep)[0]] if classify else map(os.path.dirname, labels_of(image.stem + ".jpg"))
            )
            caches |= {str(Path(home).with_suffix(".cache")) for home in homes}
        for cache in caches:
            folder.remove_derived(cache)
        outdated = (i.target for i in self._manifest.images(OUTDATED) if i.target)
        for file in itertools.chain(outdated, self._changes.leftovers):
            for name in {file, *filter(self._manifest.written, labels_of(file))}:
                folder.remove(name)
                emptied.add(os.path.dirname(name))
            folder.remove_derived(os.path.splitext(file)[0] + ".npy")
        for name in sorted({*emptied, *self._changes.stale_classes()}, reverse=True):
            folder.prune(name)
        self._manifest.db.execute(f"DELETE FROM images WHERE {OUTDATED}")
        self._manifest.commit()

    def _label(self, image: str, target: str, content: bytes, encoded: resize.Encoded) -> tuple[str, bytes]:
        layout = self._changes.layout
        if not layout.maps:
            return label_of(target), content
        suffix = Path(listing.label_file(layout, image)).suffix
        name = listing.label_in_a_copy(layout, os.sep + target, suffix if suffix == ".npy" else ".png")[1:]
        return name, maps.encode(content, suffix, encoded.sizes, layout.maps == DEPTH)

    def _copy(self, image: Image, number: int, measure: bool) -> _Copied:
        try:
            text = source.label(image.source, self._changes.layout)
            if source.stamp(image.source, text, self._changes.recipe) != image.stamp:
                raise source.Changed(image.source)
            encoded = self._encode(image.source, measure)
        except FileNotFoundError:
            raise source.Changed(image.source) from None
        except (resize.Unreadable, PermissionError) as error:
            return _Copied(image, problem=str(error))
        target = image.stem + (encoded.suffix or os.path.splitext(image.source)[1])
        files = {target: (2 * number, self._folder.receive(2 * number, encoded.content))}
        if text is not None:
            name, text = self._label(image.source, target, text, encoded)
            files[name] = 2 * number + 1, self._folder.receive(2 * number + 1, text)
        return _Copied(replace(image, target=target, shrunk=bool(encoded.suffix)), files, encoded.squared_error)

    def _place(self) -> None:
        batch, self._unplaced = self._unplaced, []
        for copied in batch:
            for name, (_, fingerprint) in copied.files.items():
                self._folder.remove(name)  # whatever has appeared there since the copy was checked
                self._manifest.own(name, fingerprint)
            if copied.problem:
                values = os.fsencode(copied.problem), os.fsencode(copied.image.stem)
                self._manifest.db.execute("UPDATE wanted SET problem = ? WHERE stem = ?", values)
            else:
                self._folder.remove_derived(copied.image.stem + ".npy")
            self._manifest.record(copied.image)
        self._manifest.commit()
        for copied in batch:
            for name, (number, _) in copied.files.items():
                self._folder.place(number, name)

    def write(self, progress: Callable[[int, int], None]) -> None:
        pending: deque[Future[_Copied]] = deque()
        done, placed = 0, time.monotonic()

        def collect() -> None:
            nonlocal done, placed
            self._unplaced.append(copied := pending.popleft().result())
            done, self.written = done + 1, self.written + (not copied.problem)
            self.squared_errors += [copied.squared_error] if copied.squared_error is not None else []
            if time.monotonic() - placed > 1:
                self._place()
                placed = time.monotonic()
            progress(done, self._total)

        try:
            with ThreadPoolExecutor(self._threads) as pool:
                for number, image in enumerate(self._changes.to_write(), 1):
                    pending.append(pool.submit(self._copy, image, number, len(self.squared_errors) < _MEASURED))
                    if len(pending) > 4 * self._threads:
                        collect()
                while pending:
                    collect()
        finally:
            self._place()
