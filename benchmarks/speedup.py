"""Sweeps a reference job, then times real epochs of its plan, its config and plain `yolo train`, in turns."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks import jobs, real
from yolotune.store.results import read_result


def share_outside_the_network(command, work):
    """Sample the trainer's thread in two epochs, and return the share that is in no forward or backward pass."""
    file, spy = work.absolute() / "stacks.txt", shutil.which("py-spy", path=Path(sys.executable).parent)
    watched = [spy, "record", "--idle", "--rate", "20", "--format", "raw", "--output", file, "--"]
    words = real.in_new_folder([*watched, *command, "epochs=2", "close_mosaic=0"], real.run_folder(work, "watched"))
    subprocess.run(words, env=real.environment(work), capture_output=True)  # py-spy's exit code is not the run's
    samples = Counter()
    for stack, count in (line.rsplit(" ", 1) for line in file.read_text().splitlines()):
        if "_do_train" in stack and not re.search(r"\b(_setup_train|setup_ddp|_start|final_eval) ", stack):
            samples[bool(re.search("_predict_once|_engine_run_backward", stack))] += int(count)
    return samples[False] / samples.total()


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("name", choices=["coco", "photos"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--ranks", nargs="+", default=["any"], help="one sweep for each: any, 1, 2")
    given = parser.parse_args()
    job, work = jobs.reference(given.name, given.coco, given.work).job, given.work
    commands, results = {"plain": real.plain(job)}, {}
    for ranks in given.ranks:
        config = real.sweep(job, work, f"{given.name}-ranks-{ranks}", *(["--ranks", ranks] if ranks != "any" else []))
        results[config.stem] = read_result(config.with_suffix(".json"))
        commands[config.stem] = real.with_plan_of(config)
    stock = results[config.stem].config
    if stock.settings != results[config.stem].baseline.settings:
        commands["config"] = [real.YOLO, "train", f"cfg={config}"]

    shutil.rmtree(work / "cache" / "staged", ignore_errors=True)
    runs = real.train_in_turns(commands, work, given.rounds, given.epochs)
    if "config" in runs:
        print(f"\nThe config, {stock.settings}:", *(f"{run.epoch_seconds:.1f} s" for run in runs["config"]))
    for name, result in results.items():
        ratios = real.speedups(runs["plain"], runs[name])
        plan, speedup = result.plan, geometric_mean(ratios)
        print(f"\n{name}: {plan.settings}")
        print(f"  sweep: {result.elapsed_seconds:.0f} s, {len(result.trials)} trials, verdict {plan.verdict}")
        print(
            f"  real {speedup:.2f}× ({', '.join(f'{r:.2f}' for r in ratios)}); "
            f"predicted {plan.speedup:.2f}× ({plan.speedup / speedup - 1:+.0%})"
        )
        print(f"  outside the network: {share_outside_the_network(commands[name], work):.1%} of an epoch")
        for label, answer, timed in (("plain", result.baseline, runs["plain"]), ("plan", plan, runs[name])):
            predicted = answer.setup_seconds + given.epochs * answer.epoch_seconds
            print(
                f"  {label}: epoch {fmean(run.epoch_seconds for run in timed):.1f} s, "
                f"predicted {answer.epoch_seconds:.1f} s; "
                f"the whole {given.epochs}-epoch command {', '.join(f'{run.wall_seconds:.0f}' for run in timed)} s, "
                f"predicted {predicted:.0f} s"
            )


if __name__ == "__main__":
    main()
