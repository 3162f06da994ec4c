"""Common NVIDIA cards, and how fast each should train.

The figures are NVIDIA's published ones. The bandwidths, and the TFLOPS of the data-centre and the larger GeForce cards,
were checked against public tables such as github.com/VladislavDuma/gpu_specs and github.com/astroC86/gpu-datasheet. A
GeForce card's TFLOPS are twice its fp32 figure. If a card comes in several forms, the figures are for the SXM or the
desktop form, unless its name says otherwise.
"""

import functools
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    gib: int
    """The memory that a job can use."""
    gigabytes_a_second: int
    teraflops: float
    """The throughput for dense fp16 products that are summed in fp32."""
    capability: tuple[int, int]

    @property
    def slowness(self) -> float:
        """The time for a step that keeps the card busy, relative to an H200.

        The exponents are guesses: YOLO's layers move many bytes per product, and small layers leave a large card idle.
        """
        return float(
            (_H200.gigabytes_a_second / self.gigabytes_a_second) ** 0.55 * (_H200.teraflops / self.teraflops) ** 0.25
        )


_H200 = Card("H200", 140, 4800, 989, (9, 0))
CARDS = (
    Card("P100", 16, 732, 18.7, (6, 0)),
    Card("T4", 15, 320, 65, (7, 5)),
    Card("V100", 16, 900, 125, (7, 0)),
    Card("A10", 22, 600, 125, (8, 6)),
    Card("A10G", 22, 600, 70, (8, 6)),
    Card("A40", 45, 696, 149.7, (8, 6)),
    Card("RTX A6000", 48, 768, 154.8, (8, 6)),
    Card("L4", 22, 300, 121, (8, 9)),
    Card("L40S", 45, 864, 362, (8, 9)),
    Card("A100", 40, 1555, 312, (8, 0)),
    Card("A100 80GB", 80, 2039, 312, (8, 0)),
    Card("H100", 80, 3350, 989, (9, 0)),
    Card("H100 PCIe", 80, 2000, 756, (9, 0)),
    _H200,
    Card("RTX 3060", 12, 360, 25.5, (8, 6)),
    Card("RTX 3060 Ti", 8, 448, 32.4, (8, 6)),
    Card("RTX 3070", 8, 448, 40.6, (8, 6)),
    Card("RTX 3070 Ti", 8, 608, 43.5, (8, 6)),
    Card("RTX 3080", 10, 760, 59.5, (8, 6)),
    Card("RTX 3080 Ti", 12, 912, 68.2, (8, 6)),
    Card("RTX 3090", 24, 936, 71.2, (8, 6)),
    Card("RTX 3090 Ti", 24, 1008, 80.0, (8, 6)),
    Card("RTX 4060", 8, 272, 30.2, (8, 9)),
    Card("RTX 4060 Ti", 8, 288, 44.1, (8, 9)),
    Card("RTX 4070", 12, 504, 58.3, (8, 9)),
    Card("RTX 4070 Ti", 12, 504, 80.2, (8, 9)),
    Card("RTX 4070 Ti SUPER", 16, 672, 88.2, (8, 9)),
    Card("RTX 4080", 16, 717, 97.5, (8, 9)),
    Card("RTX 4090", 24, 1008, 165.2, (8, 9)),
    Card("RTX 5060", 8, 448, 38.4, (12, 0)),
    Card("RTX 5060 Ti", 8, 448, 47.4, (12, 0)),
    Card("RTX 5070", 12, 672, 61.7, (12, 0)),
    Card("RTX 5070 Ti", 16, 896, 87.9, (12, 0)),
    Card("RTX 5080", 16, 960, 112.6, (12, 0)),
    Card("RTX 5090", 32, 1792, 209.5, (12, 0)),
)


_MEMORY = re.compile(r"[ -](\d\d?)(?: ?gi?b?\b|$)")


def stated_gib(name: str) -> int | None:
    """Return the memory size in a name such as `V100 32GB`, or None."""
    return (int(found[1]) or None) if (found := _MEMORY.search(name.lower())) else None


def _words(name: str) -> set[str]:
    """Split a card's name into words, so that `rtx4070ti` matches `NVIDIA GeForce RTX 4070 Ti`."""
    spaced = re.sub(r"(?<=\d)(?=ti\b|super\b)|(?<=rtx)", " ", _MEMORY.sub(r" \1gb", name.lower()))
    return set(re.findall(r"[a-z\d]+", spaced)) - {"rtx"}


@functools.cache
def named(name: str | None) -> Card | None:
    """Find a card by a name from NVML or from the user. Laptop chips and slices of a card are slower, so get None."""
    words = _words(name or "")
    is_a_part = words & {"laptop", "mobile", "mig", "grid"} or any(re.fullmatch(r"\d+[cq]", word) for word in words)
    matches = [] if is_a_part else [card for card in CARDS if _words(card.name) <= words]
    return max(matches, key=lambda card: len(card.name), default=None)
