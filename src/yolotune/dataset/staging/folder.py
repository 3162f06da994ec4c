"""Makes every change to a staged copy's files, never following a link or deleting a user's file."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from yolotune.dataset import listing
from yolotune.domain.errors import InputError
from yolotune.store import folders
from yolotune.store.manifest import Manifest, Written

INCOMING, SET_ASIDE, UNFINISHED, LOCK = ".incoming", "set-aside", ".unfinished", ".lock"
_MAPS = (("masks", ".png"), ("depth", ".png"), ("depth", ".npy"))
State = Literal["ours", "edited", "missing", "foreign"]


def content_hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def label_of(image: str) -> str:
    return listing.label_path(os.sep + image)[1:]


def labels_of(image: str) -> list[str]:
    """Return every path that the image's label may have, for any task."""
    return [label_of(image), *(listing.label_path(os.sep + image, *place)[1:] for place in _MAPS)]


def refuse_link(path: Path) -> Path:
    if os.path.normcase(os.path.realpath(path)) != os.path.normcase(path) or path.is_symlink():
        raise InputError(
            f"{path} leads through a link, and staging never writes or deletes through one.",
            "Remove the link, or stage to a new folder.",
        )
    return path


class Folder:
    def __init__(self, root: Path, manifest: Manifest, classify: bool) -> None:
        self.root, self.manifest = root, manifest
        self.set_aside = 0
        self._train = "train" if classify else os.path.join("images", "train")
        self.hidden = os.path.lexists(root / (self._train + UNFINISHED))
        if self.hidden and refuse_link(root / self._train).exists() and os.listdir(root / self._train):
            raise InputError(
                f"Files appeared in {root / self._train} while the copy was unfinished.", "Move them, and stage again."
            )
        self.aside = root / SET_ASIDE
        """Where edited files are moved. It is outside the copy if that is in our cache, which may be deleted."""
        if root.is_relative_to(os.path.realpath(folders.cache_dir())):
            self.aside = folders.data_dir() / SET_ASIDE / root.name
        self._now = f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**9}"
        if self.aside.parent != root and (earlier := root / SET_ASIDE).is_dir() and not earlier.is_symlink():
            self.aside.mkdir(parents=True, exist_ok=True)
            shutil.move(earlier, self.aside / f"before-{self._now}")

    def path(self, name: str) -> Path:
        if self.hidden and (name + os.sep).startswith(self._train + os.sep):
            name = self._train + UNFINISHED + name.removeprefix(self._train)
        return self.root / name

    def _writable(self, name: str) -> Path:
        """Return the path for `name`, and raise if its folder leads through a link.

        A link at the name itself is safe: files are only unlinked or renamed over, so it is never followed.
        """
        path = self.path(name)
        refuse_link(path.parent)
        return path

    def files_under(self, name: str) -> Iterator[str]:
        """Yield every file under this folder. Raise at a link to a folder."""
        if (folder := refuse_link(self.path(name))).is_dir():
            with os.scandir(folder) as entries:
                for entry in entries:
                    inner = os.path.join(name, entry.name)
                    yield from self.files_under(inner) if os.path.isdir(entry) else (inner,)

    def fingerprint(self, path: Path, content: bytes | None = None) -> Written:
        status = path.lstat()
        return Written(
            status.st_size, status.st_mtime_ns, content_hash(path.read_bytes() if content is None else content)
        )

    def state(self, name: str) -> State:
        path, written = self.path(name), self.manifest.written(name)
        if not os.path.lexists(path):
            return "missing"
        if written is None:
            return "foreign"
        status = path.lstat()
        if path.is_symlink() or path.is_dir() or status.st_size != written.size:
            return "edited"
        same = status.st_mtime_ns == written.mtime or content_hash(path.read_bytes()) == written.hash
        return "ours" if same else "edited"

    def remove(self, name: str) -> None:
        """Delete the file if it is still as we wrote it. Move anything else at that name to `set-aside`."""
        state, path = self.state(name), self._writable(name)
        if state == "ours":
            path.unlink()
        elif state != "missing":
            kept = self.aside / self._now / name
            (refuse_link(kept.parent) if self.aside.parent == self.root else kept.parent).mkdir(
                parents=True, exist_ok=True
            )
            shutil.move(path, kept)
            self.set_aside += 1
        self.manifest.disown(name)

    def remove_derived(self, name: str) -> None:
        """Delete a cache file that Ultralytics made from our files, so that it does not outlive them."""
        self._writable(name).unlink(missing_ok=True)

    def prune(self, name: str) -> None:
        """Remove this folder, and those above it, as far as they are empty."""
        with contextlib.suppress(OSError):
            while name:
                self._writable(name).rmdir()
                name = os.path.dirname(name)

    def make_folder(self, name: str) -> None:
        refuse_link(self.path(name)).mkdir(parents=True, exist_ok=True)

    def clear_incoming(self) -> None:
        for name in list(self.files_under(INCOMING)):
            if os.path.basename(name).isdigit():
                self._writable(name).unlink()

    def remove_working_folders(self) -> None:
        """Delete what an interrupted staging has left: incoming files, and the empty stand-in for hidden images."""
        self.clear_incoming()
        self.prune(INCOMING)
        if self.hidden and not self.path(self._train).exists():
            self.hidden = False
            self.prune(self._train)

    def receive(self, number: int, content: bytes) -> Written:
        """Write a new file where no reader looks. Any thread may call this."""
        with (path := self.root / INCOMING / str(number)).open("xb") as file:
            file.write(content)
        return self.fingerprint(path, content)

    def place(self, number: int, name: str) -> None:
        """Move a received file to its final name. Call this only after the manifest entry for it is committed."""
        (path := self._writable(name)).parent.mkdir(parents=True, exist_ok=True)
        (self.root / INCOMING / str(number)).replace(path)

    def put(self, name: str, content: bytes) -> None:
        self.remove(name)
        self.manifest.own(name, self.receive(0, content))
        self.manifest.commit()
        self.place(0, name)

    def hide_training_images(self) -> None:
        """Rename the training folder, so that plain Ultralytics cannot train on a partial copy.

        This is needed where removing our `data.yaml` is not enough, as with classification. An empty folder stays
        in its place: without one, Ultralytics would take the splits for classes.
        """
        train, hidden = refuse_link(self.root / self._train), self.root / (self._train + UNFINISHED)
        if not self.hidden and train.exists():
            train.rename(hidden)
        train.mkdir(parents=True, exist_ok=True)
        self.hidden = True

    def show_training_images(self) -> None:
        if self.hidden:
            if os.name == "nt":  # elsewhere a rename replaces an empty folder
                (self.root / self._train).rmdir()
            self._writable(self._train).rename(self.root / self._train)
            self.hidden = False
