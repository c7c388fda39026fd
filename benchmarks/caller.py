"""A process that times one cold run for each line on stdin. Arguments: MiB to hold, threads to run."""

import sys
import threading
import time

from .baselines import cold
from .harness import timed


def _serve() -> None:
    """Like an agent's threads: mostly waiting. One that never waits would measure only the GIL."""
    while True:
        time.sleep(0.02)
        sum(range(100))


def main(mebibytes: int, threads: int) -> None:
    held = [bytearray(b"x") * 2**20 for _ in range(mebibytes)]
    for _ in range(threads):
        threading.Thread(target=_serve, daemon=True).start()
    trial = timed(cold())
    for _ in sys.stdin:
        print(trial(), flush=True)
    del held


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
