"""Downloads a recording from a local S3 server, with a delay added to each request, beside pyarrow's `copy_files`.

    python -m benchmarks.s3_reading [MEGABYTES] [MILLISECONDS]

It needs SeaweedFS's `weed`, as the tests do.
"""

import os
import select
import socket
import socketserver
import sys
import tempfile
import threading
import time

from pyarrow import fs

from raytrain_neuro.data.storage import Storage
from tests.cluster.servers import s3_server


def delaying_proxy(port: int, seconds: float, requests: list[bytes]) -> socketserver.TCPServer:
    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", port)) as server:
                while True:
                    for source in select.select([self.request, server], [], [])[0]:
                        if not (content := source.recv(1 << 20)):
                            return
                        if source is self.request and content.startswith((b"GET ", b"HEAD ")):
                            requests.append(content[:4])
                            time.sleep(seconds)
                        (server if source is self.request else self.request).sendall(content)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    proxy = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    return proxy


def main(megabytes: float = 256, milliseconds: float = 50) -> None:
    content, requests, seconds = os.urandom(int(megabytes * 2**20)), [], []
    with s3_server(), tempfile.TemporaryDirectory() as folder:
        direct = os.environ["AWS_ENDPOINT_URL"]
        with fs.S3FileSystem(endpoint_override=direct).open_output_stream("lab/day.nwb") as file:
            file.write(content)
        proxy = delaying_proxy(int(direct.rpartition(":")[2]), milliseconds / 1000, requests)
        delayed = os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.server_address[1]}"
        theirs, ours = fs.S3FileSystem(endpoint_override=delayed), Storage.of("s3://lab/day.nwb")
        ways = {"copy_files": lambda: fs.copy_files(ours.path, f"{folder}/copy", theirs), "ours": ours.download}
        for name, download in ways.items():
            requests.clear()
            started = time.monotonic()
            download()
            seconds.append(time.monotonic() - started)
            print(f"{name}: {seconds[-1]:.1f} s, {len(requests)} requests")
        assert ours.local.read_bytes() == content
    print(f"{seconds[0] / seconds[1]:.1f} times as fast")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
