"""Two trainings in threads load their images at once. Ultralytics' modules must look the same to both throughout."""

import sys
import threading

import cv2
from common import JOB, saw
from ultralytics import YOLO
from ultralytics.data import base, build
from ultralytics.utils import nms

sys.setswitchinterval(1e-5)
turn, both, wrong, swapped = threading.Lock(), threading.Barrier(2), [], []
stock = base.imread, build.InfiniteDataLoader, nms.non_max_suppression


def load_beside_the_other(trainer):
    turn.release()
    both.wait(120)
    dataset = trainer.train_loader.dataset
    true = [cv2.resize(cv2.imread(file), (64, 48)) for file in dataset.im_files]
    for index in [*range(len(dataset))] * 30:
        dataset.ims[index] = None
        wrong.append((dataset.load_image(index)[0] != true[index]).any())
        swapped.append(stock != (base.imread, build.InfiniteDataLoader, nms.non_max_suppression))
    sys.exit()


def train(name):
    turn.acquire()
    model = YOLO("tiny.yaml")
    model.add_callback("on_train_epoch_start", load_beside_the_other)
    model.train(name=name, **JOB)


threads = [threading.Thread(target=train, args=(name,)) for name in "ab"]
for act in ("start", "join"):
    for thread in threads:
        getattr(thread, act)()
saw(len(wrong), sum(wrong), sum(swapped))
