"""Semantic and depth jobs, models that take text, and datasets that come as one file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import yolotune
from tests.support import QUICK, TINY, tiny, tree
from yolotune.dataset.demo import generate
from yolotune.dataset.staging import maps
from yolotune.domain.settings import Settings
from yolotune.inputs.installed import package_dir

trains = pytest.mark.trainer
BUNDLED = {file.name for file in package_dir().glob("cfg/models/*/*.yaml")}
DENSE = [
    pytest.param(
        task, name, marks=pytest.mark.skipif(name.replace("26n", "26") not in BUNDLED, reason="not in this release")
    )
    for task, name in (("semantic", "yolo26n-sem.yaml"), ("depth", "yolo26n-depth.yaml"))
]
CLIP = """import torch
class Model(torch.nn.Module):
    def encode_text(self, tokens):
        return torch.sin(tokens.float() * torch.arange(1, 513))
def load(*args, **options):
    return Model(), None
def tokenize(texts, **options):
    return torch.tensor([[sum(text.encode())] for text in texts])
clip = __import__("types").SimpleNamespace(tokenize=tokenize)
"""


@pytest.mark.parametrize("task, model", DENSE)
@pytest.mark.sampled("semantic")
def test_recommend_and_doctor_know_the_task(task, model, cli, tmp_path):
    data = generate(tmp_path / "data", task, 8, 4, 96)
    assert cli("recommend", data, "--model", model, "--out", "c.yaml").code == 0
    assert yaml.safe_load(Path("c.yaml").read_text())["task"] == task
    assert cli("doctor", data, "--model", model).code == 0
    shutil.rmtree(tmp_path / "data" / ("masks" if task == "semantic" else "depth") / "train")
    assert "Put one .png for each image" in cli("recommend", data, "--model", model).err


@trains
@pytest.mark.parametrize("task, model", DENSE)
def test_it_passes_a_stress_test_with_decoded_images_and_no_trace_in_the_dataset(task, model, run_trial, tmp_path):
    if task == "depth" and "stored as .npy files" in (package_dir() / "data/dataset.py").read_text(encoding="utf-8"):
        pytest.skip("this release reads no depth maps from PNG files")
    before = tree((data := generate(tmp_path / "data", task, 24, 4, 96)).parent)
    settings = Settings(batch=4, accelerations=("image_cache", "checkpoint"))
    trial = run_trial(settings, data, purpose="soak", model=tiny(task, tmp_path))
    assert trial.ok and trial.val_seconds > 0, trial.message
    assert tree(data.parent) == before


@trains
@pytest.mark.parametrize("task, model", DENSE)
def test_a_staged_copy_gives_the_loader_the_same_maps_and_follows_its_source(task, model, staging, tmp_path):
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    def loaded(file):
        data, args = check_det_dataset(str(file)), get_cfg(overrides={"task": task, "imgsz": 64})
        dataset = build_yolo_dataset(args, data["train"], 2, data)
        key = "semantic_mask" if task == "semantic" else "depth"
        return [dataset.get_image_and_label(index)[key].tolist() for index in range(len(dataset))]

    data = generate(tmp_path / "data", task, 4, 2, 333)
    first = next(data.parent.glob("[md]*/train/00000.png"))
    if task == "semantic":
        (data.parent / "masks").rename(data.parent / "truth")
        data.write_text(data.read_text() + "masks_dir: truth\nlabel_mapping: {0: 1}\n")
    else:
        np.save(first.with_suffix(".npy"), np.asarray(Image.open(first), np.float32) / 1000)
        first.unlink()
    assert loaded(staging(data, "--model", model)["data"]) == loaded(data)
    (data.parent / "images" / "train" / "00000.jpg").unlink()
    assert staging(data, "--model", model)["removed"] == 1
    assert not list((tmp_path / "staged").glob("*/train/00000.*"))


@pytest.mark.parametrize("mode", ["1", "L", "P", "I;16"])
def test_a_mask_keeps_its_mode_and_values_and_one_of_another_size_still_does_not_fit(mode, tmp_path):
    mask = Image.new(mode, (40, 20))
    mask.paste(Image.new(mode, (20, 20), 1))
    if mode == "P":
        mask.putpalette([0, 0, 0, 200, 0, 0])
    mask.save(file := tmp_path / "mask.png")
    for source, size in (((40, 20), (10, 5)), ((80, 40), (40, 20))):
        (copy := tmp_path / "copy.png").write_bytes(maps.encode(file.read_bytes(), ".png", (source, (10, 5)), False))
        with Image.open(copy) as staged:
            assert (staged.mode, staged.size, staged.getpalette()) == (mode, size, mask.getpalette())
            assert np.asarray(staged).astype(int).mean() == 0.5


@pytest.mark.parametrize("task, form", [("detect", "zip"), ("detect", "gztar"), ("classify", "zip")])
def test_an_archive_is_read_from_our_cache_and_stays_the_jobs_data(task, form, cli, tmp_path):
    data = generate(tmp_path / "set", task, 9, 3, 96)
    if task == "detect":
        data.write_text(data.read_text() + "path: /on/another/machine\n")
    archive = shutil.make_archive(str(tmp_path / "set"), form, tmp_path, "set")
    shutil.rmtree(tmp_path / "set")
    advice = yolotune.recommend(archive, model="yolo11n-cls.yaml" if task == "classify" else TINY)
    assert (advice.data.train_images, advice.job.data) == (9, archive)
    assert [each["kind"] for each in json.loads(cli("cache", "--clear", "--json").out)["entries"]] == ["unpacked"]
    Path(archive).write_bytes(Path(archive).read_bytes()[:300])
    assert "Cannot unpack" in cli("recommend", archive).err


@trains
def test_ndjson_is_converted_without_a_download_only_if_its_images_are_here(own_data, cli, tmp_path):
    images = [
        {
            "type": "image",
            "file": file.name,
            "split": file.parent.name,
            "annotations": {"boxes": [[0, 0.5, 0.5, 0.2, 0.2]]},
        }
        for file in own_data.parent.glob("images/*/*.jpg")
    ]
    head = {"type": "dataset", "task": "detect", "class_names": {"0": "shape"}}
    remote = [head, *(image | {"url": "https://example.invalid/a.jpg"} for image in images)]
    (file := tmp_path / "set.ndjson").write_text("\n".join(map(json.dumps, remote)))
    assert "--download" in cli("recommend", file).err
    if "local_path" not in (package_dir() / "data" / "converter.py").read_text(encoding="utf-8"):
        pytest.skip("this Ultralytics release reads NDJSON only with URLs")
    file.write_text("\n".join(map(json.dumps, [head | {"path": "data"}, *images])))
    advice = yolotune.recommend(file, model=TINY)
    assert (advice.data.train_images, advice.data.classes, advice.job.data) == (32, 1, str(file))


@trains
@pytest.mark.parametrize("name, head", [("tiny-world", "WorldDetect"), ("yoloe-tiny", "YOLOEDetect")])
@pytest.mark.sampled("yoloe")
def test_a_model_that_takes_text_is_swept_where_its_text_model_is(name, head, own_data, tmp_path, monkeypatch):
    import torch
    import ultralytics

    if head == "YOLOEDetect" and ultralytics.__version__.startswith("8.3."):
        pytest.skip("plain `yolo train` of this model fails in this Ultralytics release")
    model = yaml.safe_load(Path(TINY).read_text()) | {
        "head": [[[1, 2] if head == "WorldDetect" else [0, 1, 2], 1, head, ["nc", 512, True]]]
    }
    (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(model))
    monkeypatch.chdir(tmp_path)
    before, job = tree(own_data.parent), {"model": file, "imgsz": 64, "preset": QUICK}
    if head == "WorldDetect":
        with pytest.raises(yolotune.InputError, match="needs a text model"):
            yolotune.sweep(own_data, **job)
    torch.jit.trace(lambda tokens: torch.sin(tokens * torch.arange(1, 513)), torch.ones(2, 1)).save("mobileclip_blt.ts")
    (tmp_path / "clip.py").write_text(CLIP)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join((os.environ["PYTHONPATH"], str(tmp_path))))
    assert yolotune.sweep(own_data, **job).plan.stress_tested
    assert tree(own_data.parent) == before
