"""Records work as CUDA graphs. This is the only part of recording that needs CUDA."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from yolotune.domain.out_of_memory import is_out_of_memory
from yolotune.training.accelerations.recording import NotRecordable, Replay, T
from yolotune.training.trainer import CaptureFailed


@functools.cache
def _side_stream(device: Any) -> Any:
    """Return the stream to capture on. The default stream cannot be captured."""
    return torch.cuda.Stream(device)


def _drop_workspaces() -> None:
    """Free cuBLAS's workspaces. Call it before and after a capture, so that the graph's workspace is in its own pool.

    A shared workspace would be freed with whichever graph is freed first (pytorch issue 193402).
    """
    getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise `NotRecordable` afterwards if this thread waited for the GPU inside the block.

    It collects torch's warnings. torch's "error" mode would also raise in other threads, such as the one that plots the
    first batches.
    """
    ours, waits, show = threading.get_ident(), [], warnings.showwarning

    def note(message: Any, *details: Any) -> None:
        if "synchronizing" not in str(message):
            show(message, *details)
        elif threading.get_ident() == ours:  # a backward pass hands its warnings to the thread that started it
            waits.append(f"{details[1]}, line {details[2]}")

    with contextlib.ExitStack() as after, warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        after.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        yield
    if waits:
        raise NotRecordable(f"it waits for the GPU in {waits[0]}")


class GraphPool:
    _all: ClassVar["weakref.WeakSet[GraphPool]"] = weakref.WeakSet()

    def __init__(self, device: Any) -> None:
        self._device, self._handle, self._bytes = device, torch.cuda.graph_pool_handle(), 0
        self._all.add(self)

    def try_out(self, work: Callable[[], object]) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # what the default stream has cached is of no use to another stream
        try:
            # A wait for the device would break a capture, so look for one here, where it does no harm.
            with torch.cuda.stream(_side_stream(self._device)), _refusing_waits():
                work()
        finally:
            torch.cuda.synchronize(self._device)

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self._device)
        _drop_workspaces()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self._device)
        with contextlib.ExitStack() as after:
            # A failed capture leaves its stream selected, and freeing an old graph during one would fail it.
            after.enter_context(torch.cuda.stream(torch.cuda.current_stream(self._device)))
            after.callback(gc.enable if gc.isenabled() else gc.disable)
            after.callback(_drop_workspaces)
            gc.disable()
            try:
                # Restrict only this thread: the loader's thread keeps pinning memory, which a capture would forbid.
                with torch.cuda.graph(graph, self._handle, stream, capture_error_mode="thread_local"):
                    result = work()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise CaptureFailed(str(error)) from error
        self._bytes += torch.cuda.memory_reserved(self._device) - before
        return result, graph.replay

    def crowds_the_device(self) -> bool:
        cuda, pools = torch.cuda, sum(pool._bytes for pool in self._all)
        (free, total), reserved = cuda.mem_get_info(self._device), cuda.memory_reserved(self._device)
        allowed = total * getattr(cuda, "get_per_process_memory_fraction", lambda device: 1)(self._device)
        cached = max(0, reserved - cuda.memory_allocated(self._device) - pools)
        return bool(min(free, allowed - reserved) + cached < pools)
