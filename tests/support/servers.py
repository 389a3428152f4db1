"""Servers for tests, all on loopback. Only processes started here are ever signalled, by id."""

import random
import shutil
import socket
import time
from contextlib import contextmanager, suppress

import psutil

BUCKET = "quantfleet-test"


def free_ports(count):
    """Below the kernel's own range, and each free 10,000 higher too, where SeaweedFS puts gRPC."""
    ports = []
    for port in random.sample(range(10_500, 19_000), 500):
        with suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10_000))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.1)
    return value


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def seaweedfs(weed, folder, port):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    master, volume, filer = [other for other in free_ports(4) if other != port][:3]
    command = [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *(f"-master.port={master}", f"-volume.port={volume}", f"-filer.port={filer}", f"-s3.port={port}"),
        *(
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=100",
            "-volume.minFreeSpace=0",
            "-s3",
            "-s3.port.iceberg=0",
        ),
        *(f"-filer.localSocket={folder}/f.sock", f"-s3.localSocket={folder}/s.sock"),
    ]
    client = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))

    def is_writable():
        with suppress(BotoCoreError, ClientError):
            with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=BUCKET)
            return client.put_object(Bucket=BUCKET, Key="ready", Body=b"1")

    # In a race at start-up, 4.18's master may spin on a closed channel for ever, and starve Ray's workers.
    for tries_left in (2, 1, 0):
        shutil.rmtree(folder)
        folder.mkdir()
        with (folder / "log").open("w") as log:
            server = psutil.Popen(command, stdout=log, stderr=log, cwd=folder)
            try:
                wait_for(is_writable, "SeaweedFS")
                if not tries_left or server.cpu_percent(interval=1) < 30:
                    yield client
                    return
            finally:
                server.kill()
                server.wait()
