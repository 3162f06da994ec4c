"""Everything that leans on Ultralytics' internals. `tests/test_internals.py` has a test for each assumption."""

import contextlib
import copy
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from ultralytics.cfg import get_save_dir
from ultralytics.data import build
from ultralytics.data import utils as data_utils
from ultralytics.data.base import BaseDataset
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn.tasks import torch_safe_load
from ultralytics.utils import DEFAULT_CFG_DICT, SETTINGS, callbacks, downloads, torch_utils
from ultralytics.utils.files import increment_path

from yolotune.domain.errors import InputError
from yolotune.domain.job import buffer_length

# What each knob overrides or replaces. A knob is dropped, with a message, on a release that lacks one of them.
_HOOKS = {
    "ranks": ((BaseTrainer, "_setup_ddp"), (BaseTrainer, "_setup_train"), (BaseTrainer, "final_eval")),
    "workers": ((build, "InfiniteDataLoader"),),
    "prefetch": ((build, "InfiniteDataLoader"),),
    "val_workers": ((build, "InfiniteDataLoader"),),
    "channels_last": ((BaseTrainer, "set_model_attributes"), (BaseTrainer, "save_model")),
    "amp": ((BaseTrainer, "_setup_train"),),
}
_PER_IMAGE_LISTS = ("labels", "im_files", "npy_files", "ims", "im_hw0", "im_hw", "samples", "img_cache")


def unsupported_knobs() -> tuple[str, ...]:
    return tuple(knob for knob, hooks in _HOOKS.items() if not all(hasattr(owner, name) for owner, name in hooks))


def has_key(name: str) -> bool:
    return name in DEFAULT_CFG_DICT


def overwrites_visible_devices() -> bool:
    """Whether `device=0` replaces CUDA_VISIBLE_DEVICES, which under Slurm can pick another job's GPU."""
    return not hasattr(torch_utils, "parse_device")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _set_constants(**constants: Any) -> None:
    """Ultralytics works these out once, at import, and copies them into many modules."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ultralytics":
            vars(module).update({key: value for key, value in constants.items() if key in vars(module)})


def set_rank(rank: int, local_rank: int) -> None:
    _set_constants(RANK=rank, LOCAL_RANK=local_rank)


def use_folders(folders: dict[str, str]) -> None:
    """Carry the user's `datasets_dir` and `weights_dir` into our scratch settings, in memory."""
    dict.update(SETTINGS, folders)
    _set_constants(DATASETS_DIR=Path(folders["datasets_dir"]), WEIGHTS_DIR=Path(folders["weights_dir"]))


def refuse_downloads() -> None:
    """The AMP check fetches a model, and even a failed download leaves a `weights` folder."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ConnectionError("yolotune downloads nothing during a burst")

    downloads.safe_download = refuse


def cut_integrations() -> None:
    """No tracker, analytics or Platform callback, and no font download."""
    callbacks.add_integration_callbacks = lambda instance: None
    data_utils.check_font = lambda *args, **kwargs: None


def trainer_class(model: Any, custom: str | None) -> Any:
    """The class that `model.train()` would use, or the user's own `module:Class`."""
    if not custom:
        return model.task_map[model.task]["trainer"]
    module, _, name = custom.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(f"Cannot load the trainer {custom!r}: {error}.", "Give it as module:Class.") from None
    if not (isinstance(found, type) and issubclass(found, BaseTrainer)):
        raise InputError(f"{custom} is not an Ultralytics trainer class.", "Name a subclass of BaseTrainer.")
    return found


def runs_folder(project: str | None, task: str) -> Path:
    """Where this release puts the runs of a project."""
    place = SimpleNamespace(project=project, name="run", task=task, mode="train", exist_ok=True)
    return Path(get_save_dir(place)).parent


def unused_folder(folder: str) -> Path:
    return Path(increment_path(folder))


def checkpoint_state(file: Path) -> tuple[dict[str, Any], bool]:
    """The arguments that a checkpoint was trained with, and whether its run has finished."""
    try:
        checkpoint = torch_safe_load(str(file))[0]
    except Exception as error:
        raise InputError(
            f"Cannot load the checkpoint {file}: {error}",
            "If the run was killed while saving it, give resume= its best.pt or an epoch's file.",
        ) from None
    finished = checkpoint.get("epoch", -1) < 0 or checkpoint.get("optimizer") is None
    return dict(checkpoint.get("train_args") or {}), finished


def unwrap(model: Any) -> Any:
    return torch_utils.unwrap_model(model)


def is_compiled(model: Any) -> bool:
    return hasattr(getattr(model, "module", model), "_orig_mod")


def loader_options(workers: int | None, prefetch: int | None) -> contextlib.AbstractContextManager[None]:
    """Loaders built inside get these workers and this prefetch depth, past Ultralytics' caps."""
    loader = build.InfiniteDataLoader

    def create(**options: Any) -> Any:
        count = options["num_workers"] if workers is None else workers
        depth = (prefetch or options.get("prefetch_factor") or 4) if count else None
        return loader(**options | {"num_workers": count, "prefetch_factor": depth})

    return replaced(build, "InfiniteDataLoader", create)


def worker_pids(loader: Any) -> list[int]:
    return [worker.pid for worker in getattr(loader.iterator, "_workers", ())]


def is_sharded(loader: Any) -> bool:
    """Whether all ranks share this loader's split. On older releases rank 0 validates alone."""
    return hasattr(loader.sampler, "num_replicas")


def close_loader(loader: Any) -> None:
    if worker_pids(loader):
        loader.iterator._shutdown_workers()


def build_cached(create: Callable[[], Any]) -> tuple[Any, float]:
    """A dataset with its image cache filled, and the seconds that filling it took."""
    fill, seconds = BaseDataset.cache_images, []

    def timed(dataset: Any) -> None:
        start = time.perf_counter()
        fill(dataset)
        seconds.append(time.perf_counter() - start)

    start = time.perf_counter()
    with replaced(BaseDataset, "cache_images", timed):
        dataset = create()
    if hasattr(dataset, "samples") and cache_in_effect(dataset) != "none":  # classification fills it on first use
        for index in range(len(dataset)):
            dataset[index]
        seconds.append(time.perf_counter() - start)
    return dataset, sum(seconds)


def stretch(dataset: Any, length: int, batch: int) -> None:
    """Repeat a dataset's images until it has `length`, each repeat being a new image to the mosaic buffer."""
    count = len(dataset)
    if length <= count:
        return
    order = [i % count for i in range(length)]
    if getattr(dataset, "rect", False):  # each batch must keep to the images that share its shape
        blocks = [range(start, min(start + batch, count)) for start in range(0, count, batch)]
        order = [(block := blocks[i // batch % len(blocks)])[i % batch % len(block)] for i in range(length)]
        dataset.batch = dataset.batch[order]
    for name in _PER_IMAGE_LISTS:
        if (items := getattr(dataset, name, None)) is not None:
            distinct = [items[i] for i in range(count)]
            setattr(dataset, name, [distinct[i] for i in order])
    if hasattr(dataset, "ni"):
        dataset.ni = length
        if dataset.augment:
            dataset.max_buffer_length = buffer_length(length, batch)
            if dataset.cache != "ram" or len(dataset.buffer):
                held = [i for i, image in enumerate(dataset.ims) if image is not None]
                dataset.buffer[:] = held[: max(1, dataset.max_buffer_length - 1)]


def forget_images(dataset: Any) -> None:
    """Empty the mosaic buffer, which a declined cache's size check leaves filled."""
    for index in getattr(dataset, "buffer", ()):
        dataset.ims[index] = None
    getattr(dataset, "buffer", []).clear()


def image_files(dataset: Any, index: int) -> tuple[str, str]:
    """An image's file and its disk-cache file."""
    if hasattr(dataset, "samples"):
        return dataset.samples[index][0], str(dataset.samples[index][2])
    return dataset.im_files[index], str(dataset.npy_files[index])


def cache_in_effect(dataset: Any) -> Any:
    if hasattr(dataset, "cache_ram"):
        return "ram" if dataset.cache_ram else "disk" if dataset.cache_disk else "none"
    return dataset.cache if dataset.cache in {"ram", "disk"} else "none"


def wrap_forward(model: Any, wrapper: Callable[[Any], Any]) -> None:
    """Wrap the network's forward pass and leave the loss outside: every task's loss goes through `predict`."""
    network = unwrap(model)
    network.predict = wrapper(network.predict)


def portable_ema(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Save contiguous weights on releases that do not, and cannot fuse channels-last ones after loading them."""
    if has_key("channels_last"):
        return contextlib.nullcontext()
    return replaced(trainer.ema, "ema", copy.deepcopy(trainer.ema.ema).to(memory_format=torch.contiguous_format))


def flatten_gradients(trainer: Any) -> None:
    """On releases without channels-last, MuSGD takes a `view` of each gradient, which must then be contiguous."""
    if not has_key("channels_last") and type(trainer.optimizer).__name__ == "MuSGD":
        for parameter in trainer.model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.contiguous()


def ddp_on(device: Any) -> contextlib.AbstractContextManager[None]:
    """Ultralytics wraps the model for a GPU whose index it guesses. Name the real device instead."""
    ddp = torch.nn.parallel.DistributedDataParallel

    class OnDevice(ddp):  # type: ignore[misc,valid-type]
        def __init__(self, module: Any, **options: Any) -> None:
            super().__init__(module, **options | {"device_ids": [device.index] if device.type == "cuda" else None})

    return replaced(torch.nn.parallel, "DistributedDataParallel", OnDevice)


def gloo_average() -> contextlib.AbstractContextManager[None]:
    """Validation averages its loss with `ReduceOp.AVG`, which only NCCL is sure to have."""
    reduce = dist.reduce

    def averaging(tensor: Any, dst: int, op: Any = dist.ReduceOp.SUM) -> None:
        if op == dist.ReduceOp.AVG:
            tensor /= dist.get_world_size()
            op = dist.ReduceOp.SUM
        reduce(tensor, dst, op)

    return replaced(dist, "reduce", averaging)
