"""`yolotune compare`: shows the results of several sweeps side by side."""

from pathlib import Path

from yolotune.report.compare import Row, differences, hourly_prices, rows
from yolotune.store.results import read_result


def compare(files: list[Path], prices: list[str]) -> tuple[list[Row], list[str]]:
    """Return a row for each result, and a warning for each way in which their jobs differ."""
    results = [read_result(file) for file in files]
    names = [file.stem if len({each.stem for each in files}) == len(files) else str(file) for file in files]
    return rows(list(zip(names, results, strict=True)), hourly_prices(prices, len(files))), differences(results)
