"""Works out what must change for a copy to match its source, and refuses changes that would do harm.

This only reads the copy. The results go in the manifest's temporary table `wanted`.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from yolotune.dataset import listing
from yolotune.dataset.inspection import image_size
from yolotune.dataset.layout import Layout
from yolotune.dataset.staging import resize, source
from yolotune.dataset.staging.folder import Folder, label_of, labels_of
from yolotune.domain.errors import InputError
from yolotune.store.manifest import Image, Written

OUTDATED = "stem NOT IN (SELECT stem FROM wanted WHERE current)"
_SPLITS = ("train", "val", "test")
# Manifest version 1 decoded all formats in the same way, which matches the trainer only for these.
_RIGHT_IN_VERSION_1 = (".jpg", ".jpeg", ".png", ".bmp")


class OtherSource(InputError):
    pass


class Changes:
    def __init__(self, layout: Layout, recipe: resize.Recipe, folder: Folder) -> None:
        self.layout, self.recipe, self.folder, self.manifest = layout, recipe, folder, folder.manifest
        self.folders = source.needed_folders(layout)
        self.leftovers: list[str] = []
        """Files that an interrupted staging with manifest version 1 wrote but did not record."""
        self._name_images()
        self._check_source()
        self._check_folders()
        if self.manifest.version == 1:
            self._adopt_version_1()
        self._compare()
        self._refuse_foreign_files()

    @property
    def identity(self) -> list[str]:
        return [os.path.realpath(self.layout.data), str(self.layout.root)]

    def count(self, query: str) -> int:
        return int(self.manifest.db.execute(f"SELECT count(*) FROM {query}").fetchone()[0])

    def to_write(self) -> Iterator[Image]:
        for stem, path, stamp in self.manifest.db.execute("SELECT stem, source, stamp FROM wanted WHERE NOT current"):
            yield Image(os.fsdecode(stem), os.fsdecode(path), stamp)

    def stale_classes(self) -> list[str]:
        splits = (split for split in _SPLITS if self.layout.classify and self.folder.path(split).is_dir())
        present = (os.path.join(s, e.name) for s in splits for e in self.folder.path(s).iterdir() if e.is_dir())
        return sorted(set(present) - set(self.folders))

    def any(self) -> bool:
        return bool(
            self.count("wanted WHERE NOT current")
            or self.count(f"images WHERE {OUTDATED}")
            or self.leftovers
            or self.stale_classes()
            or not all(self.folder.path(name).is_dir() for name in self.folders)
        )

    def _name_images(self) -> None:
        """Give each image a unique name in the copy, regardless of what was staged before.

        a.jpg and a.png, or an image that is listed twice, become `a` and `a~1`.
        """
        db = self.manifest.db
        db.execute("CREATE TEMP TABLE listed (folded BLOB, name BLOB, source BLOB)")
        db.execute("CREATE TEMP TABLE wanted (stem BLOB PRIMARY KEY, source BLOB, stamp TEXT, current, problem BLOB)")
        names = ((name.lower(), name, path) for name, path in source.named_images(self.layout))
        db.executemany("INSERT INTO listed VALUES (?, ?, ?)", (tuple(map(os.fsencode, row)) for row in names))
        previous, rank = None, 0
        for folded, name, path in db.execute("SELECT * FROM listed ORDER BY folded, source"):
            previous, rank = folded, rank + 1 if folded == previous else 0
            stem = name + (b"~%d" % rank if rank or b"~" in os.path.basename(name) else b"")
            db.execute("INSERT INTO wanted VALUES (?, ?, NULL, 0, NULL)", (stem, path))

    def _check_source(self) -> None:
        if known := self.manifest.facts.get("source"):
            other = None if known == self.identity else known[known[0] == self.identity[0]]
        else:  # version 1 knew only each image's source
            first = next(self.manifest.images(), None)
            shared = self.count("images WHERE source IN (SELECT source FROM wanted)")
            ours = not first or shared or Path(first.source).is_relative_to(self.layout.root)
            other = None if ours or not first else os.path.dirname(first.source)
        if other:
            raise OtherSource(
                f"{self.folder.root} is the staged copy of another dataset, {other}.",
                "Choose another folder, or delete that copy first.",
            )

    def _files(self) -> Iterator[str]:
        for tree in ("",) if self.layout.classify else ("images", "labels", "masks", "depth"):
            for split in _SPLITS:
                yield from self.folder.files_under(os.path.join(tree, split))

    def _check_folders(self) -> None:
        """Raise if a folder in the copy is a link, before anything is read through it."""
        for _ in self._files():
            pass

    def _adopt_version_1(self) -> None:
        """Take over the files of a copy with manifest version 1, keeping the images that are still correct.

        That version recorded no content hashes, and could leave an image at another size than it recorded.
        """
        folder = self.folder
        self.manifest.note(upgrading=True)
        for image in list(self.manifest.images("target NOT NULL")):
            assert image.target
            for name in {image.target, label_of(image.target)}:
                if folder.path(name).is_file() and not folder.path(name).is_symlink():
                    self.manifest.own(name, folder.fingerprint(folder.path(name)))
            with contextlib.suppress(Exception):  # whatever cannot be checked is staged again
                self._keep_if_right(image, image.target)

    def _keep_if_right(self, image: Image, target: str) -> None:
        text, label = source.label(image.source, self.layout), self.folder.path(label_of(target))
        if (label.read_bytes() if label.exists() and not self.layout.classify else None) != text:
            if label.stat().st_mtime_ns > self.folder.path(target).stat().st_mtime_ns:  # we wrote the label first
                self.manifest.own(label_of(target), Written(-1, 0, ""))  # so it was edited in the copy
            return
        if image.stamp != source.stamp_in_version_1(image.source, self.layout, self.recipe):
            return
        size, staged = image_size(image.source), image_size(str(self.folder.path(target)))
        shrunk = sorted(staged) != sorted(size)
        right = sorted(staged) == sorted(resize.staged_size(*size, self.recipe))
        if right and (not shrunk or image.source.lower().endswith(_RIGHT_IN_VERSION_1)):
            stamp = source.stamp(image.source, text, self.recipe)
            self.manifest.record(dataclasses.replace(image, stamp=stamp, shrunk=shrunk))

    def _compare(self) -> None:
        db = self.manifest.db
        for image in self.to_write():
            stamp, current, problem = "", False, None
            with contextlib.suppress(PermissionError):  # an unreadable label is reported when the image is copied
                text = source.label(image.source, self.layout)
                stamp = source.stamp(image.source, text, self.recipe)
            old = self.manifest.image(image.stem)
            if old and (old.source, old.stamp) == (image.source, stamp):
                if old.target:
                    names = [old.target, *filter(self.manifest.written, labels_of(old.target))]
                    current = all(self.folder.state(name) == "ours" for name in names)
                else:
                    problem = self._problem(image.source)
            values = (stamp, bool(current or problem), problem and os.fsencode(problem), os.fsencode(image.stem))
            db.execute("UPDATE wanted SET stamp = ?, current = ?, problem = ? WHERE stem = ?", values)

    def _problem(self, image: str) -> str | None:
        try:
            resize.read(image)
            source.label(image, self.layout)
        except (resize.Unreadable, PermissionError) as error:
            return str(error)
        return None

    def _is_ours_by_name(self, name: str) -> bool:
        """Return whether this path belongs to one of our images, its label or its `.npy` file."""
        stem = os.path.splitext(name)[0]
        if not self.layout.classify:
            stem = os.path.join("images", stem.partition(os.sep)[2])
        query = "SELECT 1 FROM wanted WHERE stem = ?"
        return bool(self.manifest.image(stem) or self.manifest.db.execute(query, (os.fsencode(stem),)).fetchone())

    def _joins_the_dataset(self, name: str, stale_classes: tuple[str, ...]) -> bool:
        """Return whether Ultralytics would read this file as part of the copy."""
        parts = name.split(os.sep)
        if self.layout.classify:
            if name.startswith(stale_classes):
                return not (name.endswith(".npy") and self._is_ours_by_name(name))
            return len(parts) > 2 and listing.is_image(name)
        if parts[0] != "images":
            return name in labels_of(os.path.join("images", *parts[1:])) and self._is_ours_by_name(name)
        return parts[1] in self.layout.splits and listing.is_image(name) and not any(p[0] == "." for p in parts)

    def _refuse_foreign_files(self) -> None:
        stale_classes, upgrading = tuple(c + os.sep for c in self.stale_classes()), self.manifest.facts.get("upgrading")
        for name in self._files():
            if self.manifest.written(name):
                continue
            foreign, partial = self._joins_the_dataset(name, stale_classes), name.endswith(".partial")
            if upgrading and (foreign or partial) and self._is_ours_by_name(name.removesuffix(".partial")):
                self.leftovers.append(name)
            elif foreign:
                raise InputError(
                    f"yolotune did not write {self.folder.path(name)}, which makes the copy differ from its source.",
                    "Move it out of the copy (into the source, to train on it), or stage to a new folder.",
                )
