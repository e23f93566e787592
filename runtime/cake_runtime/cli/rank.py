"""The process of a rank other than 0, under --tensor-parallel. Only a worker starts it."""

import logging
import os
import signal
import sys
from multiprocessing.connection import Connection

from cake_runtime.cli.parent import exit_on_deadlock, exit_with_parent
from cake_runtime.cli.standby import import_model_code
from cake_runtime.imports import allow_lean_imports


def main() -> None:
    # Ctrl-C and systemd signal every process, but rank 0 needs this one while it drains.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()
    exit_on_deadlock()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    allow_lean_imports()
    import_model_code()
    from cake_runtime.worker.tensor_parallel.follower import follow

    follow(Connection(int(sys.argv[1])))
    os._exit(os.EX_TEMPFAIL)  # A process group's destructor would wait for the other ranks.


if __name__ == "__main__":
    main()
