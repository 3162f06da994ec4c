"""Asks Linux to keep this process, and all that it starts, from changing any file outside some folders.

Landlock covers contents and names (landlock(7)). It leaves out modes, owners and times, so a seccomp filter refuses
those calls everywhere (seccomp(2)).
"""

import contextlib
import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, on every architecture
_TRUNCATING, _NETWORK = 3, 4  # the versions of Landlock that first cover these
_CHANGES = 1 << 1 | sum(1 << bit for bit in range(4, 15))  # writing, removing, making, renaming and truncating
_CONNECTING = 1 << 1
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER = 22, 38, 2
_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050000
_EVERYWHERE = (452, 463, 466)  # fchmodat2, setxattrat and removexattrat
_METADATA_CALLS = {  # the families of chmod, chown, utime, setxattr and removexattr
    "x86_64": (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280, *_EVERYWHERE),
    "aarch64": (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88, *_EVERYWHERE),
}


def _call(function: str, *args: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in args)
    if (result := int(getattr(ctypes.CDLL(None, use_errno=True), function)(*words))) < 0:
        raise OSError(ctypes.get_errno(), function)
    return result


def _refuse_metadata_calls(numbers: tuple[int, ...]) -> None:
    tests = [(_JUMP_IF_EQUAL, len(numbers) - place, 0, number) for place, number in enumerate(numbers)]
    steps = [(_LOAD_NUMBER, 0, 0, 0), *tests, (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL | errno.EPERM)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _call("prctl", _PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


def confine(folders: Iterable[str], offline: bool) -> bool:
    """Allow writes only in these folders, and return whether the system enforces that.

    With `offline`, also refuse TCP connections where the kernel can.
    """
    if sys.platform != "linux" or platform.machine() not in _METADATA_CALLS:
        return False
    with contextlib.suppress(OSError), contextlib.ExitStack() as descriptors:
        if (version := _call("syscall", _CREATE_RULESET, None, 0, 1)) < _TRUNCATING:
            return False
        handled = struct.pack("QQ", _CHANGES, _CONNECTING * (offline and version >= _NETWORK))
        descriptors.callback(os.close, rules := _call("syscall", _CREATE_RULESET, handled, len(handled), 0))
        for folder in filter(os.path.isdir, folders):
            descriptors.callback(os.close, beneath := os.open(folder, os.O_PATH))
            _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", _CHANGES, beneath), 0)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, rules, 0)
        _refuse_metadata_calls(_METADATA_CALLS[platform.machine()])
        return True
    return False
