"""Times coco's epochs under `yolotune train` at its default level and without a sweep, against plain `yolo train`."""

from statistics import fmean, geometric_mean

from benchmarks import jobs, real


def main():
    parser = jobs.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4)
    given = parser.parse_args()
    plain = real.plain(jobs.reference("coco", given.coco, given.work).job)
    runs = real.train_in_turns(
        {"plain": plain, "ours": [*real.YOLOTUNE, *plain[1:]]}, given.work, given.rounds, given.epochs
    )
    ratios, seconds = real.speedups(runs["plain"], runs["ours"]), fmean(run.epoch_seconds for run in runs["ours"])
    print(f"{geometric_mean(ratios):.2f}× ({', '.join(f'{each:.2f}' for each in ratios)}), at {seconds:.1f} s an epoch")


if __name__ == "__main__":
    main()
