"""Sets confirmation's windows against real epochs in turns of seconds, so that the machine's drift falls on both.

It sweeps the job first. The real runs are paused outside their turns, and only the time that they run is counted.
"""

import contextlib
import signal
import subprocess
import sys
import time
from statistics import fmean

import psutil

from benchmarks import jobs, real
from benchmarks.turns import in_order
from yolotune import knobs
from yolotune.api.start.trials import set_up_trials
from yolotune.domain.options import Options
from yolotune.domain.trial import Request
from yolotune.report.progress import Progress
from yolotune.store.results import read_result


class RunInTurns:
    """Keeps the command's own epoch count, from which `optimizer=auto` chooses an optimizer of another cost."""

    def __init__(self, command, work, name):
        self._results = real.run_folder(work, name) / "results.csv"
        self._log = work / f"{name}.log"
        with self._log.open("w") as log:
            words = real.in_new_folder(command, self._results.parent)
            self._process = psutil.Popen(words, env=real.environment(work), stdout=log, stderr=subprocess.STDOUT)
        self._ran = 0.0
        self.epoch_ends = []

    def _each_process(self, act):
        for process in [self._process, *self._process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)

    def run(self, seconds):
        self._each_process(psutil.Process.resume)
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            if self._process.poll() is not None:
                sys.exit(self._log.read_text()[-3000:])
            if self._results.exists() and len(self._results.read_text().splitlines()) > 1 + len(self.epoch_ends):
                self.epoch_ends.append(self._ran + elapsed)
            time.sleep(0.1)
        self._each_process(psutil.Process.suspend)
        self._ran += time.monotonic() - start

    def close(self):
        self._each_process(psutil.Process.kill)

    @property
    def epoch_seconds(self):
        return (self.epoch_ends[-1] - self.epoch_ends[0]) / (len(self.epoch_ends) - 1)


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("name", choices=["coco", "photos"])
    parser.add_argument("--epochs", type=int, default=2, help="of plain training, after its first")
    parser.add_argument("--seconds", type=float, default=15, help="of a real run's turn")
    parser.add_argument("--window", type=float, default=7.5, help="seconds; the default is a long job's confirmation's")
    given = parser.parse_args()
    job, work = jobs.reference(given.name, given.coco, given.work).job, given.work
    config = real.sweep(job, work, given.name)
    result = read_result(config.with_suffix(".json"))
    answers = {"plain": result.baseline, "plan": result.plan}
    commands = {"plain": real.plain(job), "plan": real.with_plan_of(config)}
    runs, windows = {}, {name: [] for name in commands}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or paused runs would outlive a `kill`
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            runs[name] = run = stack.enter_context(contextlib.closing(RunInTurns(command, work, name)))
            while not run.epoch_ends:
                run.run(2)
        setup = stack.enter_context(set_up_trials(job, Options(budget=86_400), Progress()))
        while len(runs["plain"].epoch_ends) <= given.epochs:
            turn = len(windows["plain"])
            for name in in_order(runs, turn):
                settings, process = answers[name].settings, 1 + turn // 2  # as in a round: two windows a process
                stock = knobs.is_stock(setup.context, settings)
                request = Request(settings, stock, "confirm", window_seconds=given.window, process=process)
                trial = setup.supervisor.measure(request)
                assert trial.ok, trial.message
                windows[name].append(trial.epoch_seconds)
                runs[name].run(given.seconds)

    print(f"\nThe plan: {result.plan.settings}")
    for name, run in runs.items():
        print(
            f"{name}: {run.epoch_seconds:.1f} s in {len(run.epoch_ends) - 1} real epochs, {fmean(windows[name]):.1f} s "
            f"by the windows between them ({', '.join(f'{seconds:.0f}' for seconds in windows[name])})"
        )
    speedup = runs["plain"].epoch_seconds / runs["plan"].epoch_seconds
    between = fmean(windows["plain"]) / fmean(windows["plan"])
    print(
        f"Real {speedup:.2f}×; the windows between {between:.2f}× ({between / speedup - 1:+.0%}); "
        f"the sweep before {result.plan.speedup:.2f}× ({result.plan.speedup / speedup - 1:+.0%})"
    )


if __name__ == "__main__":
    main()
