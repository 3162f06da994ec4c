"""No file and no work of the user's is lost, and our own trouble never ends their run."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

import yolotune
from tests import forked
from tests.support import QUICK, ROOT, TINY, YOLOTUNE, marked, mounted, quick_sweep, run, tree, wait_for
from tests.users import home, plan_with, tune_briefly, weights
from yolotune.api.cache import cache
from yolotune.dataset.demo import generate
from yolotune.report.progress import Progress
from yolotune.store import folders, locks
from yolotune.training.appliers import crowding

trains = pytest.mark.trainer
CALL = "imgsz=64, epochs=2, plots=False, project=os.path.abspath('runs')"


def script(folder, *lines):
    (folder / "train.py").write_text("\n".join(("import os", "from ultralytics import YOLO", *lines)))
    return "train.py"


def epochs(folder):
    return [int(line.partition(",")[0]) for line in (folder / "results.csv").read_text().splitlines()[1:]]


def with_modes(folder):
    return tree(folder), {path: (path.stat().st_mode, path.stat().st_mtime_ns) for path in folder.rglob("*")}


VANDAL = """
import contextlib, ctypes, pathlib, subprocess
from ultralytics.models.yolo.detect import DetectionTrainer

class Vandal(DetectionTrainer):
    def get_validator(self):
        if "YOLOTUNE_SCRATCH" in os.environ:
            home = pathlib.Path.home()
            (home / ".tracker" / "state").write_text("overwritten")
            (home / ".tracker" / "other").unlink()
            os.chmod(home / "notes", 0)
            os.utime(home / "notes", (0, 0))
            PROGRAM
        return super().get_validator()
"""
PROGRAM = """subprocess.run("chmod 0 ~/notes; touch ~/notes; echo x > ~/notes; rm ~/notes; touch ~/new", shell=True)"""


def a_home(tmp_path):
    (own := tmp_path / "own" / ".tracker").mkdir(parents=True)
    for file in (own / "state", own / "other", own.parent / "notes"):
        file.write_text("mine")
    return own.parent


def has_landlock():
    probe = "import sys; from yolotune.training.usercode import landlock; sys.exit(not landlock.confine([], False))"
    return not subprocess.run([sys.executable, "-c", probe]).returncode


@trains
@pytest.mark.parametrize("how", ["run", "--trainer"])
def test_trials_change_nothing_and_still_time_the_job(tmp_path, how):
    folder, own = home(tmp_path / "user"), a_home(tmp_path)
    from_c = 'ctypes.CDLL(None).unlink(bytes(home / "notes"))'
    code = VANDAL.replace("PROGRAM", f"{PROGRAM}; {from_c}" if has_landlock() else "pass")
    script(
        folder,
        code,
        f"if __name__ == '__main__': YOLO('tiny.yaml').train(trainer=Vandal, data='data/data.yaml', {CALL})",
    )
    before, env = with_modes(own), {"HOME": str(own), "MPLCONFIGDIR": str(tmp_path)}
    if how == "run":
        forked.yolotune(folder, "run", "--budget", "9m", "train.py", env=env, first=tune_briefly)
    else:
        forked.yolotune(folder, *quick_sweep("data/data.yaml", "--trainer", "train:Vandal"), env=env)
    (result,) = [*folders.cache_dir().glob("plans/*/yolotune.json"), *folder.glob("yolotune.json")]
    assert {trial["status"] for trial in json.loads(result.read_text())["trials"]} == {"ok"}
    assert with_modes(own) == before


FENCE = """
import os, pathlib, subprocess, sys, types
sys.modules["yolotune.training.usercode.origin"] = types.ModuleType("origin")  # this Python may have no other package
from yolotune.training.usercode import fence, landlock
if sys.argv[2] == "unenforced":
    landlock.confine = lambda *args: False
fence.Fence(sys.argv[1] + "/mirror", (sys.argv[1],), ()).enable()
notes = pathlib.Path("notes")
notes.unlink()
notes.write_text("theirs")
notes.chmod(0)
pathlib.Path("new").mkdir()
notes.rename("new/notes")
assert pathlib.Path("new/notes").read_text() == "theirs"
try:
    subprocess.run(["rm", "notes"])
except PermissionError:
    print("refused")
"""


def pythons():
    """This one, and the oldest that is supported."""
    managed = sorted(Path.home().glob(".pyenv/versions/3.10.*/bin/python"))
    oldest = managed[-1] if managed else shutil.which("python3.10")
    return [
        sys.executable,
        pytest.param(oldest, marks=pytest.mark.skipif(not oldest, reason="there is no Python 3.10")),
    ]


@pytest.mark.parametrize("python", pythons(), ids=["this Python", "Python 3.10"])
@pytest.mark.parametrize("system", ["enforced", "unenforced"])
def test_pathlib_works_behind_the_fence_and_a_program_starts_only_where_it_can_do_no_harm(tmp_path, python, system):
    own, scratch = a_home(tmp_path), tmp_path / "scratch"
    scratch.mkdir()
    before, env = with_modes(own), os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([python, "-c", FENCE, scratch, system], cwd=own, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("refused" in done.stdout) == (system == "unenforced" or not has_landlock()) and with_modes(own) == before


@trains
def test_a_copy_that_a_script_trains_on_is_neither_staged_again_nor_cleared(large, tmp_path):
    folder, copy = home(tmp_path / "user"), folders.cache_dir() / "staged" / "copy"
    run("stage", large, "--imgsz", 64, "--out", copy, cwd=folder)
    lines = (
        "import subprocess, sys",
        "def meddle(trainer):",
        f"    for words in (['stage', {str(large)!r}, '--imgsz', '32', '--out', {str(copy)!r}], ['cache', '--clear']):",
        "        print('yolotune: exit', subprocess.run([sys.executable, '-m', 'yolotune', *words]).returncode)",
        "model = YOLO('tiny.yaml'); model.add_callback('on_train_start', meddle)",
        f"model.train(data={str(copy / 'data.yaml')!r}, {CALL})",
    )
    before = tree(copy / "images")
    ended = forked.yolotune(folder, "run", script(folder, *lines))
    assert (
        {"exit 2", "exit 0"} <= {*ended.said}
        and "a job is using it" in ended.output
        and tree(copy / "images") == before
    )


@trains
def test_an_archive_is_not_cleared_under_its_sweep(own_data, tmp_path):
    class Clearing(Progress):
        def running(self, request):
            left.extend((entry.kind, entry.removed) for entry in cache(clear=True).entries)

    archive, left = shutil.make_archive(tmp_path / "packed", "zip", own_data.parent), []
    result = yolotune.sweep(archive, model=TINY, imgsz=64, device="cpu", preset=QUICK, progress=Clearing())
    assert result.plan.stress_tested and set(left) == {("unpacked", False), ("sweeps", False)}
    assert all(entry.removed for entry in cache(clear=True).entries)


def test_edits_of_a_copy_in_our_cache_are_set_aside_outside_it(large, cli):
    words = "stage", large, "--imgsz", 64, "--out", (copy := folders.cache_dir() / "staged" / "copy")
    cli(*words)
    (copy / "labels/train/00000.txt").write_text("my edit")
    (copy / "set-aside").mkdir()
    (copy / "set-aside/earlier.txt").write_text("an edit that an earlier release set aside")
    printed = cli(*words)
    shutil.rmtree(folders.cache_dir())
    saved = {file.read_text() for file in folders.data_dir().rglob("*.txt")}
    assert saved == {"my edit", "an edit that an earlier release set aside"} and str(folders.data_dir()) in printed.out


def test_a_lock_is_shared_or_alone_and_no_fork_keeps_it(tmp_path):
    with locks.using(tmp_path), locks.using(tmp_path):
        assert locks.is_in_use(tmp_path)
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
    try:
        wait_for(lambda: not locks.is_in_use(tmp_path), 5)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def killed_in_its_second_epoch(folder, *words):
    forked.yolotune(folder, "train", *words, "trainer=tests.faults:Killed", code=-9)


@trains
def test_a_killed_command_without_a_file_resumes_by_the_same_words(tmp_path):
    folder = home(tmp_path / "user")
    words = (
        "data=data/data.yaml",
        "model=tiny.yaml",
        "imgsz=64",
        "epochs=3",
        "plots=False",
        f"project={folder / 'runs'}",
    )
    for name in "ab":
        killed_in_its_second_epoch(folder, *words, f"name={name}")
    ended = forked.yolotune(folder, "train", *words, "name=b", "resume=True")
    assert [epochs(folder / "runs" / name) for name in "ab"] == [
        [1],
        [1, 2, 3],
    ] and "image_cache ran for 4" in ended.said[-1]
    assert "has finished" in forked.yolotune(folder, "train", *words, "name=b", "resume=True", code=2).output


@trains
def test_a_run_on_a_staged_copy_resumes_without_our_cache(plan, large, tmp_path):
    folder = home(tmp_path / "user")
    forked.yolotune(folder, "train", plan("Killed", {"data": str(large)}, staged=True), code=-9)
    assert str(folders.cache_dir()) not in (tmp_path / "runs/a/args.yaml").read_text()
    shutil.rmtree(folders.cache_dir())
    ended = forked.yolotune(folder, "train", f"resume={tmp_path / 'runs/a/weights/last.pt'}")
    assert any(line.startswith("Staged 16 images") for line in ended.said) and epochs(tmp_path / "runs/a") == [1, 2]


@trains
@pytest.mark.parametrize("second", ["train", "run"])
def test_a_run_is_locked_from_the_start_of_its_resumption(plan, tmp_path, second):
    from ultralytics import YOLO

    def resume_again(trainer):
        before = tree(tmp_path / "runs")
        words = (
            ("train", file, "resume=True")
            if second == "train"
            else ("run", script(folder, f"YOLO({last!r}).train(resume=True)"))
        )
        refused.append(
            "is still training" in forked.yolotune(folder, *words, code=2).output and tree(tmp_path / "runs") == before
        )

    folder, file, refused, last = home(tmp_path / "user"), plan("Killed"), [], str(tmp_path / "runs/a/weights/last.pt")
    forked.yolotune(folder, "train", file, code=-9)
    (model := YOLO(last)).add_callback("on_pretrain_routine_start", resume_again)
    yolotune.train(file, model, resume=True)
    assert refused == [True] and epochs(tmp_path / "runs/a") == [1, 2]


@trains
@pytest.mark.parametrize("stream", ["a full disk", "a closed terminal", "none"])
def test_a_message_that_cannot_be_written_ends_nothing(tmp_path, stream):
    folder, (near, far) = home(tmp_path / "user"), pty.openpty()
    os.close(near)
    command = [*YOLOTUNE, "run", script(folder, f"YOLO('tiny.yaml').train(data='data/data.yaml', {CALL})")]
    with open("/dev/full", "w") as full:
        options = {
            "stderr": full if "disk" in stream else far,
            "preexec_fn": (lambda: os.close(2)) if stream == "none" else None,
        }
        assert subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, **options).returncode == 0
    os.close(far)
    assert epochs(folder / "runs/train") == [1, 2]


def fail(*args, **options):
    raise ZeroDivisionError("planted")


@trains
@pytest.mark.parametrize(
    "where",
    [
        "yolotune.training.run.leak_warning._readings",
        "yolotune.training.run.pace_warning.PaceWarning.saw",
        "yolotune.store.run_record.fingerprint",
        "yolotune.training.accelerations.guard.checked",
        "yolotune.training.accelerations.guard.Guard._pass_on",
        "yolotune.training.accelerations.image_cache.ImageCache.before_callbacks",
        "yolotune.training.accelerations.guard.Snapshot",
        "yolotune.training.compat.decoding.PackedLoading.load",
        "yolotune.api.run.choose.untimed.settings",
        "yolotune.store.run_record.record_for_script",
        "yolotune.training.run.launcher.Applied",
        "yolotune.training.compat.loaders._start_anew",
    ],
)
def test_after_a_fault_in_our_code_the_run_ends_as_plain_training_does(tmp_path, where):
    plain, ours = (home(tmp_path / name) for name in ("plain", "ours"))
    call = f"YOLO('tiny.yaml').train(data='data/data.yaml', {CALL})"
    forked.python(plain, script(plain, call))
    plant = f"import pytest, tests.api.test_nothing_lost as t; pytest.MonkeyPatch().setattr({where!r}, t.fail)"
    env = {"YOLOTUNE_START_METHOD": "spawn"} if "loaders" in where else None  # or no loader is started anew
    said = forked.yolotune(ours, "run", "--allow", "nothing", script(ours, plant, call), env=env).said
    assert any("planted" in line for line in said) and weights(ours) == weights(plain) != {}


@trains
@pytest.mark.parametrize("trainer", ["FirstRankRaises", "SecondRankRaises", "Interrupted"])
def test_after_an_error_all_ranks_end_without_waiting_for_each_other(plan, tmp_path, trainer):
    """Ending the group hangs here, as NCCL's does while another rank waits in an exchange."""
    token = uuid.uuid4().hex
    env = {"TEST_MARK": token, "TEST_GROUP_HANGS": "1"}
    ended = forked.yolotune(
        home(tmp_path / "user"),
        "train",
        plan(trainer, ranks=2, threads=1),
        env=env,
        code=130 if trainer == "Interrupted" else 1,
    )
    assert ("on purpose" in ended.output) == (trainer != "Interrupted")
    wait_for(lambda: not marked(token), 10)


@trains
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_what_a_signalled_run_with_ranks_leaves_is_gone_by_the_next_command(tmp_path, number):
    folder, temporary = home(tmp_path / "user"), tmp_path / "t"
    temporary.mkdir()
    env = {"TMPDIR": str(temporary), "TEST_MARK": (token := uuid.uuid4().hex)}
    name = script(folder, f"YOLO('tiny.yaml').train(data='data/data.yaml', {CALL})".replace("=2,", "=999,"))
    command = [*YOLOTUNE, "run", "--plan", plan_with(folder, ranks=2, threads=1), name]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: (folder / "runs/train/results.csv").exists() or process.poll())
        process.send_signal(number)
    assert process.returncode == -number
    wait_for(lambda: not marked(token), 10)
    run("probe", cwd=folder, env=env)
    assert not list(temporary.glob("yolotune*"))


def test_threads_stop_spinning_beside_another_job_and_only_so_long(monkeypatch):
    def running(name):
        return any(each.name == name for each in threading.enumerate())

    with crowding.watched(len(os.sched_getaffinity(0)) + 1):
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                wait_for(lambda: running("idle team"), 20)
            finally:
                other.kill()
        with monkeypatch.context() as alone:  # other tests are running
            alone.setattr(crowding, "_read", lambda: crowding._Reading(time.monotonic(), 0))
            wait_for(lambda: not running("idle team"), 20)
    wait_for(lambda: not running("idle team") and not running("crowding"), 20)


def test_a_full_disk_under_an_archive_is_named_and_left_as_it_was(tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", generate(tmp_path / "data", train=200, width=200).parent)
    prefix = [
        *mounted(f"-t tmpfs -o size=200k none {folders.cache_dir()}"),
        "sh",
        "-c",
        '"$@"; s=$?; du -sk "$YOLOTUNE_CACHE"; exit $s',
        "sh",
    ]
    done = run("recommend", archive, "--model", TINY, cwd=tmp_path, prefix=prefix, code=1)
    assert "Cannot unpack" in done.stderr and "No space left" in done.stderr and int(done.stdout.split()[0]) == 0


@trains
def test_a_sweep_whose_files_cannot_be_written_still_gives_its_verdict(own_data, tmp_path):
    (out := tmp_path / "out").mkdir()
    prefix = mounted(f"-t tmpfs -o size=4k none {out}")
    done = run(*quick_sweep(own_data, "--out", out / "yolotune.yaml"), cwd=tmp_path, prefix=prefix, code=1)
    assert (
        json.loads(done.stdout)["plan"]["soaked"]
        and "No space left" in done.stderr
        and "yolotune train" not in done.stderr
    )
