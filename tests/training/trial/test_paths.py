"""A trial writes only in its scratch folder, and reads what the real job would."""

import json
import os
import re
from pathlib import Path

import pytest
from PIL import Image

import yolotune
from tests.support import TINY, quick_sweep, run, tree
from yolotune import knobs
from yolotune.advice.doctor import examine
from yolotune.dataset.demo import generate
from yolotune.domain.settings import Settings
from yolotune.inputs import installed
from yolotune.store import locks
from yolotune.tuning.predict import footprint

trains = pytest.mark.trainer


def unhandled(defaults, text):
    """Arguments that can hold text or that speak of a file, and that `inputs/paths.py` does not list."""
    from yolotune.inputs import paths

    comments = dict(re.findall(r"^(\w+):[^#\n]*#(.*)", text, re.MULTILINE))
    textual = {
        key
        for key, default in defaults.items()
        if isinstance(default, str | None) or re.search(r"^\s*\([^)]*\b(str|Path)\b", comments.get(key, "(str)"))
    }
    return textual - {*paths.WEIGHTS, "data", "cfg", "resume", "source", "tracker", *paths.OUTPUTS, *paths.NOT_PATHS}


@trains
def test_every_argument_that_could_name_a_file_is_handled():
    from ultralytics.utils import DEFAULT_CFG_DICT

    text, code = ((installed.package_dir() / "cfg" / name).read_text() for name in ("default.yaml", "__init__.py"))
    beyond = re.findall(r'"(\w+)"', "".join(re.findall(r"allowed_custom_keys = \{(.*)\}", code)))
    assert unhandled(DEFAULT_CFG_DICT | dict.fromkeys(beyond), text) == set()
    new = {"log_dir": None, "teacher": False}
    assert unhandled(DEFAULT_CFG_DICT | new, text + "teacher: False # (bool | str) a path\n") == set(new)


@trains
def test_no_output_argument_reaches_the_users_folders(own_data, tmp_path):
    (finished := tmp_path / "runs" / "mine" / "weights").mkdir(parents=True)
    for file in (finished / "best.pt", finished / "last.pt", finished.parent / "results.csv"):
        file.write_text("precious")
    (cwd := tmp_path / "cwd").mkdir()
    before = tree(tmp_path)
    outputs = [
        f"save_dir={finished.parent}",
        f"project={tmp_path / 'runs'}",
        f"name={finished.parent}",
        "exist_ok=True",
    ]
    run(*quick_sweep(own_data, *outputs, "save_txt=True", "save_json=True", "save_period=1"), cwd=cwd)
    assert {name: content for name, content in tree(tmp_path).items() if "yolotune." not in name} == before


@trains
def test_weights_are_found_from_the_users_folder_or_stood_in_for(own_data, tmp_path):
    from ultralytics import YOLO

    YOLO(TINY).save(tmp_path / "mine.pt")
    for key in installed.default_args().keys() & {"pretrained", "distill_model"}:
        for name, stood_in in (("mine.pt", False), ("yolov8n.pt", True)):
            model = ["--model", "yolov8n.yaml"] * (key == "distill_model" and stood_in)
            result = json.loads(run(*quick_sweep(own_data, f"{key}={name}", *model), cwd=tmp_path).stdout)
            assert any("yolov8n.pt is not on this machine" in note for note in result["notes"]) == stood_in
    assert [file.name for file in tmp_path.rglob("*.pt")] == ["mine.pt"]
    assert "gone.pt" in run(*quick_sweep(own_data, "pretrained=gone.pt"), cwd=tmp_path, code=2).stderr


@trains
def test_weights_that_arrive_get_trials_of_their_own(own_data, tmp_path):
    from ultralytics import YOLO

    (config := tmp_path / "config" / "Ultralytics").mkdir(parents=True)
    (config / "settings.json").write_text(json.dumps({"weights_dir": str(tmp_path / "weights")}))

    def reused():
        words, env = quick_sweep(own_data, "--model", "yolo11n.pt"), {"YOLO_CONFIG_DIR": str(config.parent)}
        return {trial["reused"] for trial in json.loads(run(*words, cwd=tmp_path, env=env).stdout)["trials"]}

    assert reused() == {False}
    (tmp_path / "weights").mkdir()
    YOLO("yolo11n.yaml").save(tmp_path / "weights" / "yolo11n.pt")
    assert [reused(), reused()] == [{False}, {True}]


@trains
def test_models_are_found_as_ultralytics_finds_them(cli):
    from ultralytics import YOLO
    from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES

    for name in ("ultralytics/cfg/models/v8/yolov8n.yaml", "v8/yolov8n-seg.yaml", "yolov5nu.yaml"):
        job = yolotune.recommend(model=name).job
        assert YOLO(job.model).task == job.task
    published = [name for name in GITHUB_ASSETS_NAMES if re.fullmatch(r"(yolo[^_]|rtdetr).*\.pt", name)]
    assert [yolotune.recommend(model=name, cpus=2, ram="900G").job.model for name in published] == published
    assert "yolo11n-grayscale.pt" in published and cli("recommend", "--model", "v5/yolov8n.yaml").code == 2


@trains
@pytest.mark.thorough
def test_workers_run_under_a_long_tmpdir(own_data, plan, tmp_path):
    (folder := tmp_path / ("t" * 90)).mkdir()
    env, before = {"TMPDIR": str(folder)}, set(Path("/tmp").glob("yolotune-run-*"))
    result = json.loads(run(*quick_sweep(own_data, "--workers", "1"), cwd=tmp_path, env=env).stdout)
    assert {trial["status"] for trial in result["trials"]} == {"ok"}
    new = set(Path("/tmp").glob("yolotune-run-*")) - before
    idle = [each for each in new if not locks.is_in_use(each)]  # a test beside this one has others
    assert not [each for each in idle if each.exists() and not (each / "config").exists()]
    assert "Using 1 dataloader workers" in run("train", plan(workers=1), "epochs=1", cwd=tmp_path, env=env).stdout


def test_sizes_go_by_channels_and_staging_is_not_advised_where_it_shrinks_nothing(tmp_path):
    def advice(channels):
        data = generate(tmp_path / str(channels), train=8, val=2, width=1280)
        data.write_text(data.read_text() + f"channels: {channels}\n")
        for file in list(data.parent.glob("images/*/*")) * (channels == 10):
            band = Image.open(file).convert("L")
            band.save(file.with_suffix(".tiff"), save_all=True, append_images=[band] * 9)
            os.remove(file)
        return yolotune.recommend(data, imgsz=128, gpus=1, gpu_memory="24G")

    colour, bands, settings = advice(3), advice(10), Settings(workers=2, device="0")
    ram, disk = (
        [knobs.images(each, settings.but(cache=cache)) for each in (bands, colour)] for cache in ("ram", "disk")
    )
    shm = [footprint.shm_bytes(each, settings) for each in (bands, colour)]
    ratios = ram[0].ram_bytes / ram[1].ram_bytes, disk[0].disk_bytes / disk[1].disk_bytes, shm[0] / shm[1]
    assert ratios == pytest.approx([10 / 3] * 3)
    assert ["oversized-images" in {f.id for f in examine(each)} for each in (colour, bands)] == [True, False]


def test_flip_idx_counted_from_1_is_named_where_it_is_used(tmp_path, cli, plan):
    data = generate(tmp_path / "pose", "pose", 4, 2, 64)
    data.write_text(re.sub(r"flip_idx:\n- 0\n- 1", "flip_idx: [2, 1]", data.read_text()))
    for words in (
        ["sweep", data, "--model", "yolo11n-pose.yaml"],
        ["train", plan(), f"data={data}", "model=yolo11n-pose.yaml"],
    ):
        printed = cli(*words)
        assert printed.code == 2 and "counting from 0 to 1" in printed.err
    assert cli("recommend", data, "--model", "yolo11n-pose.yaml", "fliplr=0").code == 0
