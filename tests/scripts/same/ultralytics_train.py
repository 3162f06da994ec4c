"""Its path begins as that of the copy of Ultralytics beside it does. Its callback reads each checkpoint."""

from common import JOB, saw, use_a_fork

use_a_fork("__init__.py", "import os", "import os  # a copy")

import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402

model = YOLO("tiny.yaml")
model.add_callback("on_fit_epoch_end", lambda trainer: saw(torch.load(trainer.last, weights_only=False)["epoch"]))
model.train(**JOB)
