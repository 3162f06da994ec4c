"""Made-up predictions for the check before the run. An untrained model finds nothing to suppress or match."""

from typing import Any

import torch

_ANCHORS, _CLASSES = 700, 2


def crowded_boxes(device: Any, extras: int) -> Any:
    """Return a head's raw output for three images: one with many candidates, one with few and one with none."""
    generator = torch.Generator().manual_seed(0)
    boxes = 40 + 30 * torch.rand(3, 4, _ANCHORS, generator=generator)
    scores = torch.randperm(3 * _CLASSES * _ANCHORS, generator=generator).view(3, _CLASSES, -1)
    scores = scores / scores.numel()  # all different: the order of equal ones is not defined
    scores *= scores > torch.tensor([0.1, 0.99, 1.0])[:, None, None]
    return torch.cat([boxes, scores, torch.rand(3, extras, _ANCHORS, generator=generator)], 1).to(device)


def near(labels: dict[str, Any]) -> dict[str, Any]:
    """Return three predictions near each of one image's labels, each off by a different amount."""
    count, device = len(labels["cls"]), labels["cls"].device
    guesses = {"cls": labels["cls"].repeat(3), "conf": torch.linspace(0.9, 0.1, 3 * count, device=device)}
    for key in {"bboxes", "keypoints"} & labels.keys():
        guesses[key] = torch.cat([labels[key] * off for off in (1.02, 1.0, 1.1)])
    if "masks" in labels:
        guesses["masks"] = torch.cat([labels["masks"].roll(off, -1) for off in (1, 0, 2)])
    return guesses
