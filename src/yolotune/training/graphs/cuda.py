"""The only part of recording that needs CUDA."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

from yolotune.training.graphs import CaptureFailed, NotRecordable, Replay, T


@functools.cache
def _side_stream(device: Any) -> Any:
    """The default stream cannot be captured. One for all, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class GraphPool:
    def __init__(self, device: Any) -> None:
        self._device, self._handle, self._bytes = device, torch.cuda.graph_pool_handle(), 0

    def try_out(self, work: Callable[[], object]) -> None:
        """Waiting for the device would spoil a capture. Here it is only an exception."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # what the default stream has cached is of no use to another
        with contextlib.ExitStack() as after, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            after.callback(torch.cuda.synchronize, self._device)
            after.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            after.enter_context(torch.cuda.stream(_side_stream(self._device)))
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            except RuntimeError as error:
                if "synchronizing" in str(error):
                    raise NotRecordable("it waits for the GPU, to read a value or to send one") from error
                raise

    def record(self, work: Callable[[], T]) -> tuple[T, Replay]:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self._device)
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self._device)
        with contextlib.ExitStack() as after:
            # A failed capture leaves its stream selected, and freeing an old graph during one would fail it.
            after.enter_context(torch.cuda.stream(torch.cuda.current_stream(self._device)))
            after.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            try:
                # Only this thread counts: the loader's goes on pinning memory, which a capture otherwise forbids.
                with torch.cuda.graph(graph, self._handle, stream, capture_error_mode="thread_local"):
                    result = work()
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:
                raise CaptureFailed(str(error)) from error
        self._bytes += torch.cuda.memory_reserved(self._device) - before
        return result, graph.replay

    def crowds_the_device(self) -> bool:
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device) - self._bytes
        return bool(torch.cuda.mem_get_info(self._device)[0] + max(0, cached) < self._bytes)
