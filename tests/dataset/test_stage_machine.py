"""Drives `stage` through edits, links, strangers' files and interruptions, in any order."""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from PIL import Image

from tests.support import tree
from yolotune.dataset.layout import resolve
from yolotune.dataset.staging.stage import stage
from yolotune.domain.errors import InputError
from yolotune.domain.job import Job

SPLITS, SIZES = st.sampled_from(["train", "val"]), st.sampled_from([32, 64])
NAMES = st.sampled_from(["a.jpg", "a.png", "a~1.jpg", "b.jpg"])
MINE = b"a stranger's"


def dataset_in(folder):
    """What training reads of a copy."""
    files = tree(folder).items()
    own = ("yolotune-stage.db", ".lock", "set-aside", "UNFINISHED.txt", ".incoming", "unreadable.txt")
    return {
        name: content
        for name, content in files
        if not name.startswith(own) and "mine" not in name and (content or not name.startswith(("labels", "images")))
    }


def stop_at_call(number, how):
    """Ends the process, or presses Ctrl-C, at one of the calls that staging makes."""
    calls = itertools.count()

    def profile(frame, event, argument):
        if event == "c_return" and argument.__name__ in {"unlink", "replace", "rename", "mkdir", "rmdir", "execute"}:
            stop() if next(calls) == number else None

    def stop():
        if how == "kill":
            os._exit(9)
        raise KeyboardInterrupt

    return profile


class Staging(RuleBasedStateMachine):
    task = "detect"

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.source, self.out, self.clock = self.home / "source", self.home / "copy", itertools.count(1)
        self.classes, self.strangers, self.obstacles = ["cat", "dog"], 0, []
        for split in ("train", "val"):
            for name in self.classes * (self.task == "classify"):
                (self.source / split / name).mkdir(parents=True)
            self.write_image(split, "first.jpg", 200)
        self.rename_class("cat")

    def teardown(self):
        shutil.rmtree(self.home)

    def image(self, split, name):
        return self.source / (f"{split}/{self.classes[0]}" if self.task == "classify" else f"images/{split}") / name

    def stage(self, imgsz, out):
        data = self.source if self.task == "classify" else self.source / "data.yaml"
        return stage(resolve(str(data), self.task), Job("yolo11n.pt", task=self.task, imgsz=imgsz), out, 1)

    def fresh(self, imgsz):
        shutil.rmtree(self.home / "fresh", ignore_errors=True)
        self.stage(imgsz, self.home / "fresh")
        return dataset_in(self.home / "fresh")

    @rule(split=SPLITS, name=NAMES, width=st.sampled_from([0, 24, 200]))
    def write_image(self, split, name, width):
        (file := self.image(split, name)).parent.mkdir(parents=True, exist_ok=True)
        now = next(self.clock)
        Image.new("RGB", (width, width), (now * 37 % 256, 0, 0)).save(file) if width else file.write_text("corrupt")
        os.utime(file, (now, now))
        if self.task == "detect":
            (label := self.source / "labels" / split / f"{file.stem}.txt").parent.mkdir(parents=True, exist_ok=True)
            label.write_text(f"{now % 2} 0.5 0.5 0.2 0.2\n") if now % 3 else label.unlink(missing_ok=True)
        self.source_files = tree(self.source)

    @rule(split=SPLITS, name=NAMES)
    def delete_image(self, split, name):
        self.image(split, name).unlink(missing_ok=True)
        self.source_files = tree(self.source)

    @rule(name=st.sampled_from(["ant", "cat", "yak"]))
    def rename_class(self, name):
        for split in ("train", "val") * (self.task == "classify"):
            (self.source / split / self.classes[0]).rename(self.source / split / name)
        self.classes[0] = name
        if self.task == "detect":
            (self.source / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {self.classes}\n")
        self.source_files = tree(self.source)

    def pick(self, index, paths):
        placeholder = self.out / "train" if (self.out / "train.unfinished").exists() else None
        paths = sorted(p for p in paths if not {"set-aside", ".incoming"} & set(p.parts) and p != placeholder)
        return paths[index % len(paths)] if paths and not self.obstacles else None

    @rule(index=st.integers(0, 20), suffix=st.sampled_from([".cache", ".npy", ".md", ".jpg"]))
    def leave_a_file(self, index, suffix):
        if (self.out / "yolotune-stage.db").exists():
            folder = self.pick(index, [self.out, *filter(Path.is_dir, self.out.rglob("*"))])
            if folder:
                (file := folder / f"mine{next(self.clock)}{suffix}").write_bytes(MINE)
                self.strangers += 1
                self.obstacles += [file] * (suffix == ".jpg" or self.task == "classify")

    @rule(index=st.integers(0, 20), hard=st.booleans())
    def link_into_the_source(self, index, hard):
        twins = (path for path in self.out.rglob("*") if (self.source / path.relative_to(self.out)).exists())
        path = self.pick(index, (p for p in twins if not any(p.rglob("mine*")) and p.name != "data.yaml"))
        if path:
            twin = self.source / path.relative_to(self.out)
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            path.hardlink_to(twin) if hard and twin.is_file() else path.symlink_to(twin)
            self.obstacles += [path] * twin.is_dir()

    def clear_obstacles(self):
        for path in self.obstacles:
            for found in [path] if path.is_symlink() else list(self.out.rglob(path.name)):
                self.strangers -= not found.is_symlink()
                found.unlink()
        self.obstacles = []

    @rule(imgsz=SIZES)
    def stage_to_the_end(self, imgsz):
        try:
            self.stage(imgsz, self.out)
        except InputError as error:
            assert self.obstacles or "mine" in error.cause
            self.obstacles += list(self.out.rglob("mine*"))
            self.obstacles = list(dict.fromkeys(self.obstacles))
            self.clear_obstacles()
            self.stage(imgsz, self.out)
        assert dataset_in(self.out) == self.fresh(imgsz) and self.stage(imgsz, self.out).written == 0

    @rule(imgsz=SIZES, call=st.integers(0, 200), how=st.sampled_from(["kill", "ctrl-c"]))
    def stage_until_a_call(self, imgsz, call, how):
        self.stage_and_be_stopped(imgsz, call, how)

    def stage_and_be_stopped(self, imgsz, call, how):
        before = dataset_in(self.out)
        if (pid := os.fork()) == 0:
            with contextlib.suppress(BaseException):
                sys.setprofile(stop_at_call(call, how))
                self.stage(imgsz, self.out)
                os._exit(0)
            os._exit(1)
        status = os.waitpid(pid, 0)[1]
        if any(self.out.glob("train/*" if self.task == "classify" else "data.yaml")):  # all that Ultralytics asks
            assert dataset_in(self.out) in (before, self.fresh(imgsz))
        return bool(status)

    @invariant()
    def the_source_is_unchanged(self):
        assert tree(self.source) == self.source_files

    @invariant()
    def strangers_files_are_all_there(self):
        assert [file.read_bytes() for file in self.out.rglob("mine*")] == [MINE] * self.strangers


class StagingClasses(Staging):
    task = "classify"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it kills forked children")
@pytest.mark.parametrize("machine", [Staging, StagingClasses])
def test_a_complete_copy_equals_a_fresh_one_and_the_source_never_changes(machine):
    examples = int(os.environ.get("STAGE_EXAMPLES", "15"))
    run_state_machine_as_test(
        machine,
        settings=settings(max_examples=examples, stateful_step_count=25, suppress_health_check=list(HealthCheck)),
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it kills forked children")
@pytest.mark.parametrize(("machine", "how"), [(Staging, "kill"), (StagingClasses, "ctrl-c")])
def test_a_change_of_size_can_be_stopped_at_every_point(machine, how):
    staging, stopped = machine(), []
    staging.stage_to_the_end(64)
    for call in range(200):
        stopped.append(staging.stage_and_be_stopped(32, call, how))
        staging.stage_to_the_end(64)
        if not stopped[-1]:
            break
    staging.teardown()
    assert len(stopped) > 50 and not stopped[-1]
