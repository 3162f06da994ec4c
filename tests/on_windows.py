"""Uses yolotune as a Windows user would, and runs the commands that it prints in cmd.exe. It takes about 8 minutes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from yolotune.dataset.demo import generate
from yolotune.domain.shell import Shell

CMD = Shell("Windows")
JOB = ["--model", "yolo11n.yaml", "--imgsz", "96"]


def in_cmd(line):
    """As if typed at the prompt."""
    start = time.monotonic()
    done = subprocess.run(line, shell=True, capture_output=True, encoding="utf-8", errors="replace")
    print(f"{time.monotonic() - start:4.0f} s, exit {done.returncode}: {line}", flush=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def yolotune(*words):
    return in_cmd(CMD.command(["yolotune", *map(str, words)]))


def set_up(home):
    """Scratch settings, and the two commands on the PATH even where no installer has put them there."""
    import matplotlib

    (settings := home / "Ultralytics").mkdir()
    shutil.copyfile(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), settings / "Arial.ttf")
    os.environ.update(YOLO_CONFIG_DIR=str(home), YOLOTUNE_CACHE=str(home / "our cache"), PYTHONUTF8="1")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", PATH=f"{os.environ['PATH']};{home}")
    (home / "yolotune.bat").write_text(f'@"{sys.executable}" -m yolotune %*')
    (home / "entry.py").write_text("if __name__ == '__main__':\n    import ultralytics.cfg as c\n    c.entrypoint()")
    (home / "yolo.bat").write_text(f'@"{sys.executable}" "{home / "entry.py"}" %*')
    os.chdir(home)


def check_quoting():
    words = ["a b", "it's", "x&y|z", "(1)^", "ends\\", "C:\\my data\\", "0,1", "50%", "%PATH%", "<>", ""]
    echo = CMD.command([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words])
    assert json.loads(in_cmd(echo).stdout) == words


def check_quick_commands(data):
    assert json.loads(yolotune("probe", "--json").stdout)["system"] == "Windows"
    assert json.loads(yolotune("recommend", data, *JOB, "--json").stdout)["settings"]["batch"] >= 8
    findings = json.loads(yolotune("doctor", data, *JOB, "--json").stdout)["findings"]
    (stage,) = {finding["fix"] for finding in findings if finding["fix"].startswith("yolotune stage")}
    assert "/" not in stage and "Train with" in in_cmd(stage).stdout


def check_sweep_and_training(data):
    out = Path("my plans & more", "tuned.yaml")
    printed = yolotune("sweep", data, *JOB, "--workers", "0,2", "--budget", "10m", "--out", out, "--verbose").stdout
    print(printed)
    result = json.loads(out.with_suffix(".json").read_text(encoding="utf-8"))
    timed = [trial["requested"] for trial in result["trials"] if trial["status"] == "ok"]
    assert len({json.dumps(settings) for settings in timed}) >= 6 and any(settings["workers"] for settings in timed)
    assert result["plan"]["verdict"] == "faster" and "\\x1b" not in printed
    commands = [line.strip() for line in printed.splitlines() if line.startswith(("    yolo ", "    yolotune t"))]
    commands[:0] = [line.strip() for line in printed.splitlines() if line.startswith("    yolotune stage")][-1:]
    commands = [line for line in commands if " ..." not in line]
    assert any(line.startswith("yolotune train") for line in commands)
    for number, line in enumerate(commands):
        short = f" epochs=1 plots=False {CMD.command([f'project={Path.cwd()}'])} name=run{number}"
        workers = " workers=2" * line.startswith("yolotune train")
        in_cmd(line + (short + workers) * (" train " in line))
        assert " train " not in line or Path(f"run{number}", "weights", "last.pt").exists()


def check_a_script_without_a_main_guard(data):
    Path("plan.yaml").write_text("schema: 1\nsettings: {workers: 1, val_workers: 0}")
    call = f"data={str(data)!r}, imgsz=64, epochs=1, fraction=0.1, plots=False, project={str(Path('own').absolute())!r}"
    Path("train.py").write_text(f"from ultralytics import YOLO\nYOLO('yolo11n.yaml').train({call})")
    assert "Using 1 dataloader workers" in yolotune("run", "--plan", "plan.yaml", "train.py").stdout
    assert os.listdir("own") == ["train"]
    assert json.loads(yolotune("explain", Path("own", "train"), "--json").stdout)["epoch_seconds"] > 0


if __name__ == "__main__":
    assert sys.platform == "win32", "This needs Windows. .ci/windows runs it under Wine."
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        set_up(Path(folder))
        dataset = generate(Path(folder, "my data (2)"), train=256, val=32, width=1280)
        check_quoting()
        check_quick_commands(dataset)
        check_sweep_and_training(dataset)
        check_a_script_without_a_main_guard(dataset)
        os.chdir(Path(folder).parent)
    print("All checks passed.")
