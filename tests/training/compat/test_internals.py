"""What we assume of Ultralytics and torch, held against the installed release. Real trials cover the other hooks."""

import os

import pytest
import torch
import ultralytics
from ultralytics.cfg import get_cfg
from ultralytics.data import build
from ultralytics.data.utils import IMG_FORMATS, check_det_dataset
from ultralytics.engine import trainer
from ultralytics.utils import DEFAULT_CFG_DICT, NUM_THREADS, SETTINGS, downloads

from yolotune.domain.errors import InputError
from yolotune.domain.job import DEFAULTS, buffer_length
from yolotune.domain.settings import Settings
from yolotune.inputs import features, installed, models
from yolotune.probe import probe_machine
from yolotune.probe.software import probe_software
from yolotune.training import apply
from yolotune.training.compat import datasets, environment, gpus

pytestmark = pytest.mark.trainer


def dataset(data, mode, batch):
    spec = check_det_dataset(str(data))
    return build.build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), spec[mode], batch, spec, mode, rect=mode == "val")


def test_defaults_formats_threads_and_folders():
    assert {key: DEFAULT_CFG_DICT[key] for key in DEFAULTS} == DEFAULTS
    assert set(IMG_FORMATS) == features.image_suffixes()
    assert probe_machine().cpu.stock_threads == NUM_THREADS
    assert installed.folders()["datasets_dir"] == SETTINGS["datasets_dir"]


def test_versions_are_read_without_importing():
    found = probe_software()
    assert (found.torch, found.ultralytics, found.torch_cuda) == (
        torch.__version__,
        ultralytics.__version__,
        torch.version.cuda or "",
    )


def test_a_models_size_is_known_from_its_name():
    real = sum(p.numel() for p in ultralytics.YOLO("yolo11s.yaml").model.parameters())
    assert models.estimate_parameters("yolo11s.pt") == pytest.approx(real, rel=0.02)


def test_the_amp_check_in_a_trial_leaves_no_weights_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "safe_download", downloads.safe_download)  # so that it is put back
    environment.refuse_downloads()
    with pytest.raises(ConnectionError):  # which the check takes for being offline
        ultralytics.YOLO(tmp_path / "weights" / "yolo11n.pt")
    assert not any(tmp_path.iterdir())


def test_the_rank_reaches_every_module_that_copied_it():
    environment.set_rank(3, 1)
    seen = (trainer.RANK, trainer.LOCAL_RANK, build.RANK)
    environment.set_rank(-1, -1)
    assert seen == (3, 1, 3) and trainer.RANK == -1


def test_a_stretched_dataset_has_the_buffer_of_a_large_one(own_data):
    train = dataset(own_data, "train", 8)
    assert train.max_buffer_length == buffer_length(32, 8)
    datasets.repeated_to_length(train, 500, 8, own=False)
    for index in range(200):
        train[index]
    assert len(train) == 500 and sum(image is not None for image in train.ims) == 63


def test_a_stretched_validation_set_still_stacks_into_batches(own_data):
    from PIL import Image

    for index, image in enumerate((own_data.parent / "images" / "val").glob("*.jpg")):
        Image.new("RGB", (20 + 20 * index, 90)).save(image)
    val = dataset(own_data, "val", 3)
    datasets.repeated_to_length(val, 30, 3, own=False)
    assert [len(batch["img"]) for batch in build.build_dataloader(val, 3, 0, shuffle=False)] == [3] * 10


def test_old_releases_are_kept_inside_slurms_gpus(monkeypatch):
    monkeypatch.setattr(features, "hides_gpus", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    initialised = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", lambda: initialised.append(os.environ["CUDA_VISIBLE_DEVICES"]))
    with gpus.claimed("1,2") as device:
        assert (device, initialised) == ("0,1", ["6,7"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6,7" and gpus.as_on_the_host("0,2") == "4,7"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(InputError, match="cannot move"), gpus.claimed("0"):
        pass


def test_tf32_is_set_and_put_back():
    with apply.Applied(Settings(device="0", tf32=True)).process():
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
