"""What a private Ray runs in place of a worker: it has the fork server make one, and lives as long as that does.

It runs as a script, and imports only what is quick to import.
"""

import json
import os
import socket
import sys
from contextlib import suppress

SOCKET_VARIABLE = "RAYTRAIN_NEURO_FORK_SOCKET"
STARTED = b"+"


def main() -> None:
    request = json.dumps({"arguments": sys.argv[1:], "environment": dict(os.environ)}).encode() + b"\n"
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[SOCKET_VARIABLE])
        server.sendall(request)
        if server.recv(1) == STARTED:
            with suppress(OSError):
                server.recv(1)
            return
    # The server is gone, or can't make this kind of worker. Ray's own launcher lies beside its worker script.
    launcher = sys.argv[1].rpartition("/")[0] + "/setup_worker.py"
    os.execv(sys.executable, [sys.executable, launcher, *sys.argv[1:]])


if __name__ == "__main__":
    main()
