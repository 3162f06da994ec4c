"""Finds what kind of disk a folder is on, and how much space is free there."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil

from yolotune.domain.machine import Storage
from yolotune.probe import sysfs

_KINDS = {
    "cloud": ("drivefs", "drive", "gcsfuse", "s3fs", "rclone", "blobfuse", "blobfuse2", "mountpoint-s3", "goofys"),
    "network": ("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "lustre", "gpfs", "beegfs", "ceph", "9p", "sshfs"),
    "overlay": ("overlay",),
    "memory": ("tmpfs", "ramfs"),
}


def _mounts(root: Path) -> list[sysfs.Mount]:
    if found := sysfs.mounts(root):
        return found
    with contextlib.suppress(OSError):
        partitions = psutil.disk_partitions(all=True)
        return [sysfs.Mount("", "/", p.mountpoint, tuple(p.opts.split(",")), p.fstype, p.device) for p in partitions]
    return []


def _kind(mount: sysfs.Mount, queue: Path) -> str:
    name = mount.filesystem.lower()
    labels = {name.removeprefix("fuse."), mount.source} if name.startswith("fuse") else {name}
    for kind, names in _KINDS.items():
        if labels.intersection(names):
            return kind
    if "remote" in mount.options:
        return "network"
    if name.startswith("fuse") or name in {"virtiofs", "macfuse"}:
        return "fuse"
    # Virtual disks report that they are rotational, whatever the real hardware is.
    virtual = Path(mount.source).name.startswith(("vd", "xvd")) or any(
        word in sysfs.text(queue.parent / "device/model").lower() for word in ("virtual", "persistentdisk", "qemu")
    )
    return "spinning" if sysfs.text(queue / "rotational") == "1" and not virtual else "local"


def can_be_tmpdir(folder: str) -> bool:
    """Return whether loader workers can use the folder as TMPDIR.

    They add 32 bytes to its path to name a socket, and a socket's path has at most 104 bytes.
    """
    return os.name == "nt" or len(os.fsencode(folder)) < 64 or not os.access("/tmp", os.W_OK)


def probe_storage(folder: Path, root: Path = Path("/")) -> Storage:
    folder = Path(os.path.realpath(folder))
    existing = next((path for path in (folder, *folder.parents) if os.path.isdir(path)), folder)
    free = None
    with contextlib.suppress(OSError):
        free = shutil.disk_usage(existing).free
    writable = os.access(existing, os.W_OK)
    under = [mount for mount in _mounts(root) if folder.is_relative_to(mount.point)]
    if not under:
        kind = "network" if str(folder).startswith("\\\\") else "unknown"
        return Storage(str(folder), kind=kind, free_bytes=free, writable=writable)
    mount = max(reversed(under), key=lambda m: len(m.point))
    block = (root / "sys/dev/block" / mount.device).resolve()
    queue = block / "queue" if (block / "queue").is_dir() else block.parent / "queue"  # a partition uses its disk's
    read_ahead = sysfs.text(queue / "read_ahead_kb") or sysfs.text(
        root / "sys/class/bdi" / mount.device / "read_ahead_kb"
    )
    return Storage(
        path=str(folder),
        filesystem=mount.filesystem,
        kind=_kind(mount, queue),
        mount=mount.point,
        device=mount.source,
        free_bytes=free,
        writable=writable,
        strict_atime=bool(mount.device) and not {"noatime", "relatime", "ro"}.intersection(mount.options),
        read_ahead_kb=sysfs.number(read_ahead),
    )
