"""The cache of decoded images gives the bytes that their files would, whatever happens to it or to them."""

import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from ultralytics.data import base

from tests.loading import dataset, epochs, textured
from tests.support import ROOT, TINY, mounted, tree
from tests.whole_runs import train
from yolotune.domain.machine import Storage
from yolotune.domain.settings import Settings
from yolotune.store import folders, packs
from yolotune.store.image_pack import Pack, Source
from yolotune.training.accelerations.checks import compare
from yolotune.training.compat import open_pack

pytestmark = [pytest.mark.trainer, pytest.mark.usefixtures("trained_before")]
INF = float("inf")


@pytest.fixture
def data(tmp_path):
    return textured(tmp_path / "data")


@pytest.fixture
def decodes():
    """The files that OpenCV has decoded. A patch that counted them would be code of the user's."""
    seen = []
    sys.setprofile(lambda frame, event, called: event == "c_call" and called is base.cv2.imdecode and seen.append(1))
    yield seen
    sys.setprofile(None)


def next_run(data, *more, **args):
    open_pack.OpenPack.by_folder.clear()
    return dataset(data, "image_cache", *more, **args)


def assert_same(ours, plain, **options):
    assert compare.identical(epochs(ours, **options), epochs(plain, **options)) and ours.buffer == plain.buffer


def pack_file():
    (file,) = packs.home().glob(f"*/{packs.FILE}")
    return file


@pytest.mark.parametrize(
    ("task", "args"),
    [("detect", {}), ("segment", {"copy_paste": 0.5, "mixup": 0.5}), ("pose", {"mosaic": 0}), ("obb", {"imgsz": 160})],
)
def test_batches_are_the_same_bytes_and_each_image_is_decoded_once(tmp_path, decodes, task, args):
    data = textured(tmp_path / "data", task)
    plain = epochs(dataset(data, task=task, **args), count=3)
    before, files = len(decodes), tree(data.parent)
    for _ in range(2):
        assert compare.identical(epochs(next_run(data, task=task, **args), count=3), plain)
        assert len(decodes) - before == 24 < before
    assert tree(data.parent) == files


def test_a_changed_source_or_size_is_noticed(data):
    epochs(ours := next_run(data))
    first, second = (Path(file) for file in ours.im_files[:2])
    Image.open(first).rotate(180).save(first)
    content, dates = second.read_bytes(), second.stat()
    second.write_bytes(content[:-300] + bytes(298) + content[-2:])  # the same size and, next, the same date
    os.utime(second, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert_same(next_run(data), dataset(data))
    ours, plain = next_run(data), dataset(data)
    ours.imgsz = plain.imgsz = 48  # as a callback for progressive resizing does
    assert compare.identical(ours.load_image(3), plain.load_image(3))


def test_a_transform_may_write_to_its_image(data):
    def scribble(labels):
        labels["img"] //= 2
        return labels

    epochs(next_run(data))
    ours, plain = next_run(data), dataset(data)
    for each in (ours, plain):
        each.transforms.insert(0, scribble)
    assert_same(ours, plain, count=2)
    assert_same(next_run(data), dataset(data))


def test_it_holds_a_part_and_older_packs_make_room(data, tmp_path, decodes, monkeypatch):
    epochs(next_run(data))
    whole, older = pack_file().stat().st_size, pack_file()
    monkeypatch.setenv("YOLOTUNE_IMAGE_CACHE_SIZE", f"{whole // 1024 - 100}K")
    other = textured(tmp_path / "other")
    gc.collect()
    epochs(next_run(other))
    assert not older.exists() and pack_file().stat().st_size <= whole - 100 * 1024
    decodes.clear()
    ours = epochs(next_run(other))
    assert 4 < len(decodes) < 20 and compare.identical(ours, epochs(dataset(other)))


def source(number, version=0):
    return Source(np.random.default_rng(number).bytes(16), bytes([version]) * 16)


def image(number, version=0):
    return np.random.default_rng([number, version]).integers(0, 256, (5 + number, 7, 3), np.uint8)


def served(pack, versions):
    """The numbers of the images that it has, each of which must be right."""
    checked = bytearray(pack.checked_bytes)
    found = {number: pack.get(source(number, version), checked) for number, version in versions.items()}
    for number, each in found.items():
        assert not each or (np.array_equal(each.image, image(number, versions[number])) and each[1] == (number, 9))
    return {number for number, each in found.items() if each}


def put(pack, number, version=0):
    pack.put(source(number, version), image(number, version), (number, 9), bytearray(pack.checked_bytes))


DAMAGE = st.tuples(st.sampled_from(["put", "put", "edit", "cut", "zero", "flip"]), st.integers(0, 7), st.floats(0, 1))


@given(st.lists(DAMAGE, max_size=25))
def test_no_damage_between_runs_gives_a_wrong_image_and_the_pack_heals(tmp_path_factory, steps):
    file, versions = tmp_path_factory.mktemp("pack") / "a.pack", dict.fromkeys(range(8), 0)
    for action, number, share in steps:
        pack = Pack(file, INF, 0, slots=32)
        versions[number] += action == "edit"
        put(pack, number, versions[number])
        content = bytearray(file.read_bytes())
        place = int(share * (len(content) - 1))
        if action == "cut":
            del content[place:]
        elif action in {"zero", "flip"}:
            content[place : place + 1 + 40 * number] = bytes(
                0 if action == "zero" else ~byte & 255 for byte in content[place : place + 1 + 40 * number]
            )
        file.write_bytes(content)
        served(Pack(file, INF, 0, slots=32), versions)
    pack = Pack(file, INF, 0, slots=32)
    for number, version in versions.items():
        put(pack, number, version)
    assert len(served(pack, versions)) == 8 or any(action == "flip" for action, *_ in steps)  # which can fill the table


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_killed_writer_costs_only_its_image(tmp_path, writes):
    def die_halfway():
        write, done = pack._write, []

        def mortal(offset, content):
            if len(done) == writes:
                write(offset, bytes(content)[: len(content) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            done.append(write(offset, content))

        pack._write = mortal
        put(pack, 1)

    put(pack := Pack(tmp_path / "a.pack", INF, 0), 0)
    (writer := multiprocessing.get_context("fork").Process(target=die_halfway)).start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and served(pack, {0: 0, 1: 0}) == {0}
    put(pack, 1), put(pack, 2)
    assert served(pack, dict.fromkeys(range(3), 0)) == {0, 1, 2}


def test_writers_at_once_store_each_image_once(tmp_path):
    pack, alone = (Pack(tmp_path / name, INF, 0, slots=256) for name in ("a.pack", "b.pack"))
    fill = lambda pack: [put(pack, number) for number in range(60)]  # noqa: E731
    writers = [multiprocessing.get_context("fork").Process(target=fill, args=(pack,)) for _ in range(4)]
    [writer.start() for writer in writers], fill(alone), [writer.join() for writer in writers]
    assert len(served(pack, dict.fromkeys(range(60), 0))) == 60 and pack.size == alone.size


def test_threads_that_share_a_pack_each_get_their_own_image(tmp_path):
    pack = Pack(tmp_path / "a.pack", INF, 0, slots=4096)
    checked = bytearray(pack.checked_bytes)

    def stored_and_read(number):
        pack.put(source(number), image(number % 60), (number, 9), checked)
        found = [pack.get(source(number), checked) for _ in range(20)]
        return all(each and np.array_equal(each.image, image(number % 60)) for each in found)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(stored_and_read, range(600)))


def test_a_growing_pack_keeps_few_files_open(tmp_path):
    pack, held, before = Pack(tmp_path / "a.pack", INF, 0), [], psutil.Process().num_fds()
    for number in range(40):
        put(pack, number)
        held.append(pack.get(source(number), bytearray(pack.checked_bytes)).image)
    assert psutil.Process().num_fds() - before <= 8 and all(map(np.array_equal, held, map(image, range(40))))


def test_a_full_pack_whose_sources_changed_starts_anew(tmp_path):
    for version in (0, 1, 1):
        pack = Pack(tmp_path / "a.pack", 2000, 0, slots=32)
        for number in range(8):
            put(pack, number, version)
    assert 2 < len(served(pack, dict.fromkeys(range(8), 1))) < 8


@pytest.mark.parametrize(("version", "images"), [(1, set()), (2, {0, 1, 2})])
def test_a_stored_pack_opens_unless_its_version_could_hold_another_files_pixels(tmp_path, version, images):
    file = Path(shutil.copy(ROOT / f"tests/data/format-{version}/images.pack", tmp_path))
    assert served(Pack(file, INF, 0), dict.fromkeys(range(4), 0)) == images


def test_packs_of_the_first_version_are_deleted_when_a_run_starts(data):
    (old := packs.home() / "data-64-0123abcd").mkdir(parents=True)
    shutil.copy(ROOT / "tests/data/format-1/images.pack", old)
    next_run(data)
    assert not old.exists() and pack_file()


@pytest.mark.parametrize("switch", ["setUseOptimized", "LOAD_TRUNCATED_IMAGES"])
def test_a_switch_of_a_decoder_is_part_of_an_images_key(data, decodes, monkeypatch, request, switch):
    next_run(data).load_image(0)
    request.addfinalizer(lambda: base.cv2.setUseOptimized(True))
    base.cv2.setUseOptimized(False) if switch[0] == "s" else monkeypatch.setattr(open_pack.ImageFile, switch, True)
    next_run(data).load_image(0)
    assert len(decodes) == 2


GIVES_WAY = """
import sys
from tests.training.accelerations.test_image_cache import *
from yolotune.training.accelerations import image_cache
packs.PACK_SPARE_DISK, image_cache._LEAST_ROOM = 0, 0
data, disk = Path(sys.argv[1]), folders.cache_dir()

def fill(trainer):
    if trainer.epoch == 1:  # up to where one more checkpoint fits only in the pack's room
        (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - trainer.last.stat().st_size // 2))

run = train(TINY, data, disk, ["image_cache"], callbacks={"on_train_epoch_start": fill}, save_period=1, imgsz=256)
assert not list(packs.home().glob("*/*.pack")) and len(list(run.trainer.wdir.glob("epoch*"))) == 3, run.said
assert "the checkpoints need its disk" in run.said[0]
"""


def test_the_cache_gives_way_to_checkpoints(data):
    prefix = mounted(f"-t tmpfs -o size=30m none {folders.cache_dir()}")
    done = subprocess.run([*prefix, sys.executable, "-c", GIVES_WAY, data], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


FULL_DISK = """
import sys
from tests.training.accelerations.test_image_cache import *
packs.PACK_SPARE_DISK = float(sys.argv[2])
for _ in range(2):
    assert_same(next_run(sys.argv[1]), dataset(sys.argv[1]), count=2)
assert pack_file().stat().st_blocks > 100 and shutil.disk_usage(packs.home()).free < 30_000
"""


@pytest.mark.parametrize("spare", ["0", "-inf"], ids=["seen coming", "met in a write"])
def test_a_full_disk_costs_only_time(data, spare):
    prefix = mounted(f"-t tmpfs -o size=150k none {folders.cache_dir()}")
    done = subprocess.run([*prefix, sys.executable, "-c", FULL_DISK, data, spare], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_run_with_workers_ends_on_the_same_weights_and_a_trial_shares_its_pack(data, tmp_path, run_trial):
    job = {"settings": {"workers": 2}, "batch": 2, "val": True, "epochs": 2}
    plain, ours = (train(TINY, data, tmp_path, each, check=True, **job) for each in ((), ["image_cache"]))
    assert compare.identical(ours.steps, plain.steps) and ours.usage["image_cache"].ran == 24
    size = pack_file().stat().st_size
    trial = run_trial(Settings(batch=2, accelerations=("image_cache",)), data)
    assert trial.ok and trial.accelerations[0].ran and pack_file().stat().st_size == size


def test_a_pack_without_room_is_not_counted_as_having_run(data, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOTUNE_IMAGE_CACHE_SIZE", "1K")
    run = train(TINY, data, tmp_path, ["image_cache"], epochs=1)
    assert run.usage["image_cache"].ran == 0 and "no room" in run.said[0]


def test_where_it_cannot_run_it_says_why(data, tmp_path, monkeypatch):
    def reason(**args):
        return train(TINY, data, tmp_path, ["image_cache"], check=True, epochs=1, **args).usage["image_cache"].reason

    assert "cache=ram already" in reason(cache="ram")
    with monkeypatch.context() as patch:
        patch.setattr(open_pack, "probe_storage", lambda folder: Storage(kind="network"))
        assert "on network storage" in reason()
    (tmp_path / "file").touch()
    monkeypatch.setenv("YOLOTUNE_CACHE", str(tmp_path / "file"))
    assert "YOLOTUNE_CACHE names another" in reason()
    monkeypatch.setattr(base, "imread", lambda *args, plain=base.imread, **options: plain(*args, **options))
    assert "imread is not as Ultralytics" in reason()


def test_the_command_lists_and_clears_only_what_is_ours_and_idle(cli, data, tmp_path):
    def entries(*words):
        printed = cli("cache", "--json", *words)
        assert printed.code == 0, printed.err
        return {Path(entry["path"]).name[:4]: entry for entry in json.loads(printed.out)["entries"]}

    home, in_use = folders.cache_dir(), next_run(data)
    epochs(in_use)
    for name in ("copy", "used"):
        assert cli("stage", data, "--imgsz", 64, "--out", home / "staged" / name).code == 0
    train(TINY, home / "staged/copy/data.yaml", tmp_path, epochs=1, cache="disk")
    theirs = [
        home / name for name in ("images/train/a.jpg", "staged/used/labels/notes.md", f"sweeps/{'a' * 32}/a", "demo-x")
    ]
    for file in [*theirs, home / "sweeps" / ("0" * 16) / "journal.jsonl"]:
        file.parent.mkdir(parents=True, exist_ok=True), file.write_text("text")
    source_files = tree(data.parent)
    cli("cache")  # which takes training's output with it

    assert entries().keys() == {"data", "copy", "used", "0000"} and entries("images")["data"]["bytes"] > 100_000
    assert "--clear deletes them" in cli("cache").out and cli("cache", "image").code == 2
    reasons = {name: entry["reason"] for name, entry in entries("--clear").items()}
    assert reasons == {
        "data": "a job is using it",
        "copy": "",
        "0000": "",
        "used": "it holds files that yolotune did not write",
    }
    del in_use
    gc.collect()
    assert entries("images", "--clear")["data"]["removed"] and entries().keys() == {"used"}
    assert all(file.exists() for file in theirs) and tree(data.parent) == source_files
    assert cli("stage", data, "--imgsz", 64, "--out", home / "staged" / "used").code == 0
