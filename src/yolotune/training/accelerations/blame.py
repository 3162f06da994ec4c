"""Decides whose code caused an error. Work is retried only if an acceleration may have caused it."""

import dis
import traceback
from types import FrameType, TracebackType

from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.training.accelerations import Accelerator
from yolotune.training.usercode import origin


def _is_raised_by_a_statement(last: TracebackType) -> bool:
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] in {"RAISE_VARARGS", "RERAISE"}


def is_the_users(error: Exception) -> bool:
    """Return whether the user's code caused the error.

    A torch operator that fails inside their code does not count: our memory layout or precision may be the cause.
    """
    frames: list[FrameType] = []
    step = last = error.__traceback__
    while step:
        frames.append(step.tb_frame)
        last, step = step, step.tb_next
    if any(frame.f_code.co_name == "run_callbacks" for frame in frames):
        return True
    if is_out_of_memory(error):  # wherever this happens, an acceleration may hold the memory
        return False
    for frame in reversed(frames):
        if origin.is_our_frame(frame) or isinstance(frame.f_locals.get("self"), Accelerator):
            return False
        if origin.is_users_frame(frame):
            assert last
            return not isinstance(error, RuntimeError | TypeError) or _is_raised_by_a_statement(last)
    return False


def nearness(error: Exception) -> dict[int, int]:
    """Map the id of each object with a method in the traceback to its depth. Deeper is nearer to the error."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return {id(frame.f_locals.get("self")): depth for depth, frame in enumerate(frames)}
