"""A dataset for spawned workers. This module imports little, as each of them must import it."""

import os
import time


class Meeting:
    def __init__(self, folder, workers):
        self.folder, self.workers = folder, workers

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def __reduce__(self):
        return _meet, (self.folder, self.workers), {"more_than_a_pipe_holds": bytes(1 << 20)}


def _meet(folder, workers):
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(list(folder.iterdir())) < workers:
        assert time.monotonic() < deadline, "the other workers never came"
        time.sleep(0.05)
    return Meeting(folder, workers)
