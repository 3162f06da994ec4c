"""How a process waits for its turn while another one is being timed."""

import time
from collections.abc import Callable

# Each look takes about 0.3 ms of a virtual core, which every waiting rank takes from the one that is timed.
_SHORTEST, _LONGEST = 0.02, 0.25  # seconds between two looks
_LATE = 0.1  # of the wait so far


def wait_until(is_ready: Callable[[], bool]) -> None:
    """Looks often at first, and seldom once the turn is clearly another's."""
    start = time.monotonic()
    while not is_ready():
        time.sleep(min(_LONGEST, max(_SHORTEST, _LATE * (time.monotonic() - start))))
