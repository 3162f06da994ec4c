"""A fork's box loss has a factor that is 1 until a callback raises it."""

from common import JOB, use_a_fork

use_a_fork("utils/loss.py", "return loss_iou, loss_dfl", "return loss_iou * getattr(BboxLoss, 'factor', 1), loss_dfl")

from ultralytics import YOLO  # noqa: E402
from ultralytics.utils.loss import BboxLoss  # noqa: E402

model = YOLO("tiny.yaml")
model.add_callback("on_train_epoch_end", lambda trainer: setattr(BboxLoss, "factor", 2 + trainer.epoch))
model.train(**JOB)
