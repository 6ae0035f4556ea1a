"""Real servers for the tests and drills: two Ray nodes that share no disk, and an S3 server."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from raytrain_neuro.cluster.environment import environment, private_environment
from tests.cluster.live import RAY, family, free_port, kill, running, wait_for

WEED = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
SECRET = "a-secret-that-no-file-may-hold"


def can_isolate():
    """Only as root, and in a network of our own, whose interfaces nobody else needs."""
    names = [name for _, name in socket.if_nameindex()]
    return os.geteuid() == 0 and bool(shutil.which("ip")) and not any(name.startswith(("e", "w")) for name in names)


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


class Cluster:
    """A head and a second node, each with a core and a logical GPU.

    Where `can_isolate`, the second has its own network, host name and /tmp, and doesn't see the `hidden` folders.
    """

    def __init__(self, hidden=(), *, cpus=1, gpus=1, store=300_000_000, second=True):
        self._second = second
        self._hidden, self._stack, self.isolated = hidden, ExitStack(), can_isolate()
        self._resources = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--object-store-memory={store}"]
        self.head_ip, self._joined = "10.77.0.1" if self.isolated else "127.0.0.1", 1
        self.address, self._dashboard = f"{self.head_ip}:{free_port()}", free_port()
        self.jobs = f"http://127.0.0.1:{self._dashboard}"

    def __enter__(self):
        with ExitStack() as self._stack:
            enter = self._stack.enter_context
            self.home = Path(enter(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
            variables = private_environment(os.environ, self.home)
            enter(environment({name: variables[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}))
            self._env = os.environ | variables | {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
            self._env |= {
                "RAY_preload_python_modules": "raytrain_neuro.cluster.collector",
                "RAY_enable_metrics_collection": "0",
            }
            if self.isolated:
                self._env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
                del self._env["GLOO_SOCKET_IFNAME"], self._env["NCCL_SOCKET_IFNAME"]
                self._make_namespaces()
            port = self.address.rpartition(":")[2]
            head = ["--head", f"--port={port}", f"--dashboard-port={self._dashboard}", f"--temp-dir={self.home}"]
            self.head = self._start(
                [], [*head, f"--node-ip-address={self.head_ip}", f"--ray-client-server-port={free_port()}"], self._env
            )
            if self._second:
                self.add_second()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _make_namespaces(self):
        script = 'for folder; do mount -t tmpfs none "$folder"; done; hostname second; echo; exec sleep infinity'
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script, "sh", *self._hidden, "/tmp"]
        holder = self._stack.enter_context(running(command, stdout=subprocess.PIPE))
        holder.stdout.readline()
        self.inside = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts"]
        ip("link", "add", "to-second", "type", "veth", "peer", "name", "to-head", "netns", holder.pid)
        self._stack.callback(subprocess.run, ["ip", "link", "delete", "to-second"])
        ip("address", "add", f"{self.head_ip}/24", "dev", "to-second")
        ip("link", "set", "to-second", "up")
        setup = "ip link set lo up; ip address add 10.77.0.2/24 dev to-head; ip link set to-head up"
        home = f"mkdir -p {self.home}; echo '{{}}' > {self.home}/ray_bootstrap_config.yaml"
        subprocess.run([*self.inside, "sh", "-ec", f"{setup}; {home}"], check=True)

    def _start(self, prefix, options, env):
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        log = self.home / f"start-{uuid.uuid4().hex}.log"
        with log.open("w") as file:
            command = [*prefix, RAY, "start", "--block", *self._resources, *ports, *options]
            node = self._stack.enter_context(running(command, env=env, stdout=file, stderr=file))
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, "a node")
        assert node.poll() is None, log.read_text()
        return node

    def add_second(self, *more, **variables):
        env = {name: value for name, value in self._env.items() if not name.startswith("AWS_") or "METADATA" in name}
        options = [f"--address={self.address}", f"--node-ip-address={'10.77.0.2' if self.isolated else '127.0.0.2'}"]
        options += more
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", **variables}
        with suppress(AssertionError):  # On a busy machine, Ray may give up on the first start.
            self.second = self._start(self.inside if self.isolated else [], options, env)
            return
        self.second = self._start(self.inside if self.isolated else [], options, env)

    def submit(self, *arguments):
        """The command that runs `tune.py` as a job."""
        job = [RAY, "job", "submit", "--address", self.jobs, "--working-dir", ".", "--"]
        return [*job, sys.executable, "tune.py", *arguments]


class S3Server:
    """SeaweedFS on loopback, with one bucket."""

    url = "s3://lab"

    def __init__(self, folder):
        self.folder, self.process = folder, None
        self._ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "an-access-key-of-the-lab",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        options = [f"-{name}={port}" for name, port in self._ports.items()]
        options += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-master.telemetry=false", "-s3.port.iceberg=0"]
        with (self.folder / "log").open("a") as log:
            command = [WEED, "server", "-s3", f"-dir={self.folder}", "-ip=127.0.0.1", *options]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        wait_for(self._writable, "the S3 server", 120)

    def _writable(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        s3 = fs.S3FileSystem(endpoint_override=self.variables["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
        with suppress(OSError):
            s3.create_dir("lab")
            with s3.open_output_stream("lab/ready") as file:
                file.write(b"yes")
            return True

    def kill(self):
        kill(family(self.process))
        self.process.wait()


@contextmanager
def s3_server():
    with tempfile.TemporaryDirectory() as folder:
        server = S3Server(Path(folder))
        with environment(server.variables):
            try:
                server.start()
                yield server
            finally:
                server.kill()
