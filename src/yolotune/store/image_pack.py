"""Stores decoded images in one file (a pack), which many processes and threads fill and memory-map at once.

The file is a header, a hash table and records. A writer appends a record under a lock and then names it in the table,
so one that is killed leaves only unused bytes. Nothing is ever rewritten or cut off, and nothing is written through
the mapping, where a full disk would kill the process. A reader trusts a record only after its checksum has matched.
"""

import contextlib
import hashlib
import math
import mmap
import os
import shutil
import struct
import threading
import weakref
import zlib
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

VERSION = 2
_MAGIC = b"yolotune pack %02d" % VERSION
_HEADER = struct.Struct("<16s16sQQ")  # magic, identity, slots, and the bytes of outdated records
_SLOT = struct.Struct("<8sQ")  # the start of a key, and where its record is
_RECORD = struct.Struct("<16s16s5I")  # key, stamp, height, width, channels, and the source's height and width
_RECORD_BYTES = 64  # with its checksum and padding, so that pixels start on a cache line
SLOTS, _PROBES = 1 << 19, 16
_MOST_MAPPINGS = 8  # each holds a file descriptor, for as long as one of its images is in use
_LOCK_SECONDS = 1.0
_FILES = threading.Lock()  # threads share each open file, and its position

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_FILES.acquire, after_in_parent=_FILES.release, after_in_child=_FILES.release)


@dataclass(frozen=True)
class Source:
    """Identifies a source image: `key` hashes its path and how it is decoded, and `stamp` its size and times."""

    key: bytes
    stamp: bytes

    @classmethod
    def of(cls, real_path: str, decoding: str) -> "Source":
        now = os.stat(real_path)
        state = now.st_size, now.st_mtime_ns, now.st_ctime_ns  # ctime changes even when a copy keeps the mtime
        return cls(_digest(os.fsencode(real_path) + b"\0" + decoding.encode()), _digest(repr(state).encode()))


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=16).digest()


class Mapped(np.ndarray[Any, Any]):
    """A read-only image in a pack. Slices and copies of it have no `offset`."""

    offset: int | None = None


class Found(NamedTuple):
    image: Any
    source_shape: tuple[int, int]


def is_usable(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, struct.error), path.open("rb") as file:
        magic, _, slots, outdated = _HEADER.unpack(file.read(_HEADER.size))
        records = path.stat().st_size - _HEADER.size - (slots + _PROBES) * _SLOT.size
        return bool(magic == _MAGIC and 0 < slots <= SLOTS and 2 * outdated <= records)
    return False


def _create_empty(path: Path, slots: int) -> None:
    with (partial := path.with_suffix(".new")).open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, os.urandom(16), slots, 0))
        file.truncate(_HEADER.size + (slots + _PROBES) * _SLOT.size)
    partial.replace(path)


class Pack:
    """A pack that grows to at most `most` bytes, and leaves `spare` bytes of its disk free.

    A pack that is mostly outdated is replaced by an empty one when it is opened.
    """

    def __init__(self, path: Path, most: float, spare: float, slots: int = SLOTS) -> None:
        self.path, self._most, self._spare = path, most, spare
        with self._lock(timeout=30):
            if not is_usable(path):
                _create_empty(path, slots)
            with path.open("rb") as file:
                _, self.identity, self.slots, _ = _HEADER.unpack(file.read(_HEADER.size))
        self._full = False
        self._forget_the_file()
        self._opened()

    def _forget_the_file(self) -> None:
        self._files: list[FileIO] = []
        self._owner, self._mapping = 0, memoryview(b"")
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def close(self) -> None:
        """Close the file. Images that are still in use keep their part of it mapped."""
        with _FILES:
            for file in self._files:
                file.close()
            self._forget_the_file()

    def delete(self) -> None:
        with contextlib.suppress(OSError):  # Windows cannot delete an open file; the next run then replaces it
            self._count_as_outdated(self.size)
            self.path.unlink()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in {"_files", "_owner", "_mapping", "_mappings"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_the_file()

    def _lock(self, timeout: float) -> Any:
        return FileLock(self.path.with_suffix(".lock")).acquire(timeout, poll_interval=0.002)

    def _opened(self, to_map: bool = False) -> FileIO:
        """Return this process's handle for reading and writing, or its separate handle for mapping.

        Each process opens its own, since a fork would share the file position. On Windows, mapping moves the position.
        """
        if self._owner != os.getpid():
            files = [FileIO(self.path, mode) for mode in ("r+", "r")]
            closers = [weakref.finalize(self, file.close) for file in files]
            if any(file.read(_HEADER.size)[16:32] != self.identity for file in files):
                for close in closers:
                    close()
                raise FileNotFoundError(f"{self.path} has been replaced")
            self._files, self._owner = files, os.getpid()
        return self._files[to_map]

    def _read(self, offset: int, count: int) -> bytes:
        with _FILES:
            self._opened().seek(offset)
            return self._opened().read(count)

    def _write(self, offset: int, content: Any) -> None:
        with _FILES:
            self._opened().seek(offset)
            if self._opened().write(content) != len(content):
                raise OSError("a short write")

    @property
    def size(self) -> int:
        with _FILES:
            return os.fstat(self._opened().fileno()).st_size

    def _slot_of(self, key: bytes) -> tuple[int | None, int]:
        """Return the key's slot and its record's offset, or else a free slot (None if there is none) and 0."""
        first = int.from_bytes(key[8:], "little") % self.slots
        window = self._read(_HEADER.size + first * _SLOT.size, _PROBES * _SLOT.size)
        for number, (start, offset) in enumerate(_SLOT.iter_unpack(window), first):
            if start == key[:8] or not offset:
                return number, offset
        return None, 0

    def image_at(self, offset: int, shape: tuple[int, ...]) -> Mapped:
        if offset + math.prod(shape) > len(mapping := self._mapping):
            with _FILES:
                grown = mmap.mmap(self._opened(to_map=True).fileno(), 0, access=mmap.ACCESS_READ)
                self._mappings.add(grown)
                mapping = self._mapping = memoryview(grown)
        image = Mapped(shape, np.uint8, mapping, offset)
        image.offset = offset
        return image

    def get(self, source: Source, checked: Any) -> Found | None:
        """Return the stored image, or None if it is missing, outdated or damaged.

        `checked` is a buffer of `checked_bytes` bytes. Processes that share it verify each record's checksum only once.
        """
        with contextlib.suppress(OSError, struct.error):
            slot, offset = self._slot_of(source.key)
            head = self._read(offset, _RECORD_BYTES)
            key, stamp, *sizes = _RECORD.unpack_from(head)
            shape, start = tuple(sizes[:3]), offset + _RECORD_BYTES
            if (key, stamp) != (source.key, source.stamp) or (end := start + math.prod(shape)) > self.size:
                return None
            if end > len(self._mapping) and len(self._mappings) >= _MOST_MAPPINGS:
                image: Any = np.frombuffer(self._read(start, end - start), np.uint8).reshape(shape)
            else:
                image = self.image_at(start, shape)
                _prefetch_pages(self._mapping.obj, start, end)
            checksum = head[_RECORD.size : _RECORD.size + 4]
            if checked[slot] == checksum[0] | 1 or checksum == _checksum(head[: _RECORD.size], image):
                checked[slot] = checksum[0] | 1
                return Found(image, (sizes[3], sizes[4]))
        return None

    @property
    def checked_bytes(self) -> int:
        return int(self.slots + _PROBES)

    def put(self, source: Source, image: Any, source_shape: tuple[int, int], checked: Any) -> None:
        """Store the image. Do nothing once there is no room."""
        if self._full or image.dtype != np.uint8 or image.ndim != 3:
            return
        image, head = np.ascontiguousarray(image), _RECORD.pack(source.key, source.stamp, *image.shape, *source_shape)
        checksum = _checksum(head, image)
        try:
            with self._lock(_LOCK_SECONDS):
                slot, earlier = self._slot_of(source.key)
                # Another worker may have stored this image in the meantime.
                if slot is not None and not (earlier and self.get(source, checked)):
                    self._append(slot, source, (head + checksum).ljust(_RECORD_BYTES, b"\0"), image, bool(earlier))
                    checked[slot] = checksum[0] | 1
        except TimeoutError:
            pass
        except (OSError, struct.error):
            self._full = True

    def _append(self, slot: int, source: Source, head: bytes, image: Any, replaces: bool) -> None:
        offset, count = -(-self.size // _RECORD_BYTES) * _RECORD_BYTES, _RECORD_BYTES + image.nbytes
        if offset + count > self._most or shutil.disk_usage(self.path.parent).free - count < self._spare:
            if replaces:  # or a full pack would never be renewed, however many of its sources have changed
                self._count_as_outdated(self.size)
            raise OSError("no room")
        self._write(offset, head)
        self._write(offset + _RECORD_BYTES, image.reshape(-1).data)
        self._write(_HEADER.size + slot * _SLOT.size, _SLOT.pack(source.key[:8], offset))
        if replaces:
            self._count_as_outdated(count)

    def _count_as_outdated(self, count: int) -> None:
        *facts, outdated = _HEADER.unpack(self._read(0, _HEADER.size))
        self._write(0, _HEADER.pack(*facts, outdated + count))

    def read_ahead(self, most: float) -> None:
        """Read about `most` bytes into the page cache in file order, which is many times faster than training order."""
        with contextlib.suppress(OSError), self.path.open("rb", buffering=0) as file:
            chunk = bytearray(1 << 22)
            while file.tell() < most and file.readinto(chunk):
                pass


def _prefetch_pages(mapping: Any, start: int, end: int) -> None:
    """Ask the kernel for these pages now, so that workers load them in parallel, not the trainer one by one."""
    if hasattr(mmap, "MADV_WILLNEED") and end <= len(mapping):
        start -= start % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_WILLNEED, start, end - start)


def _checksum(head: bytes, image: Any) -> bytes:
    return zlib.crc32(image.data, zlib.crc32(head)).to_bytes(4, "little")
