"""A part of sets_a_value.py."""

from ultralytics.data.dataset import YOLODataset

shift, plain = 0, YOLODataset.update_labels_info


def faded(dataset, label):
    return plain(dataset, label | {"img": label["img"] >> shift})


YOLODataset.update_labels_info = faded
