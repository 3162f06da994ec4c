"""Brings a batch's predictions and labels to the host in a few reads, where Ultralytics' own code matches them."""

from typing import Any, NamedTuple

import torch

from yolotune.training.compat import validation

_LARGE = ("img", "masks", "sem_masks")  # these stay on the device


class OnTheHost(NamedTuple):
    predictions: list[dict[str, Any]]
    batch: dict[str, Any]
    mask_overlaps: list[Any] | None
    """For each image, the IoU of every label's mask with every prediction's."""


def _fetched(tensors: list[Any]) -> list[Any]:
    """Copy the tensors to the host in one transfer."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _label_masks(masks: Any, counts: list[int], in_one_image: bool) -> Any:
    if not in_one_image:
        return masks.split(counts)
    numbers = torch.arange(1, max(counts) + 1, device=masks.device)[:, None, None]
    return ((numbered == numbers[:count]).float() for numbered, count in zip(masks, counts, strict=True))


def _mask_overlap(labels: Any, predicted: Any) -> Any:
    if not (len(labels) and len(predicted)):
        return labels.new_zeros(len(labels), len(predicted))
    if labels.shape[1:] != predicted.shape[1:]:
        labels = (torch.nn.functional.interpolate(labels[None], predicted.shape[1:], mode="bilinear")[0] > 0.5).float()
    return validation.mask_iou(labels.flatten(1), predicted.flatten(1).float())


def to_the_host(predictions: list[dict[str, Any]], batch: dict[str, Any], masks_in_one_image: bool) -> OnTheHost:
    labels = batch | {key: value.cpu() for key, value in batch.items() if torch.is_tensor(value) and key not in _LARGE}
    overlaps = None
    if "masks" in predictions[0]:
        counts = labels["batch_idx"].long().bincount(minlength=len(predictions)).tolist()
        masks = _label_masks(batch["masks"], counts, masks_in_one_image)
        overlaps = _fetched([_mask_overlap(own, each["masks"]) for own, each in zip(masks, predictions, strict=True)])
    columns = {key: _fetched([each[key] for each in predictions]) for key in predictions[0] if key not in _LARGE}
    return OnTheHost(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], labels, overlaps
    )


def masks_of(prototypes: Any, coefficients: Any, boxes: Any, shape: Any) -> Any:
    """Return the predicted masks at the prototypes' size.

    Ultralytics' version sends four numbers to the device for each image, and waits for that.
    """
    _, height, width = prototypes.shape
    logits = (coefficients @ prototypes.float().flatten(1)).view(len(boxes), height, width)
    across, down = boxes[:, 0::2] * (width / shape[1]), boxes[:, 1::2] * (height / shape[0])
    return validation.crop_mask((logits > 0).byte(), torch.stack([across, down], -1).flatten(1))
