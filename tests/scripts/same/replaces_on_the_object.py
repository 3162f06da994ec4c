"""A callback replaces a method of the trainer and one of its dataset, on the objects themselves."""

from common import JOB
from ultralytics import YOLO


def replace(trainer):
    def step():
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        trainer.ema.update(trainer.model)

    def upside_down(index):
        image, *shapes = type(dataset).load_image(dataset, index)
        return image[::-1].copy(), *shapes

    dataset = trainer.train_loader.dataset
    trainer.optimizer_step, dataset.load_image = step, upside_down


model = YOLO("tiny.yaml")
model.add_callback("on_train_start", replace)
model.train(**JOB)
