"""A real S3 server on loopback, which checks its clients' signatures."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

from pyarrow import fs

from tests.support.faults import wait_for
from tests.support.runs import ROOT

WEED = shutil.which("weed", path=f"{ROOT / '.venv-seaweedfs/bin'}:{os.environ['PATH']}")
KEY, SECRET = "raykeep-test-key", "a/made+up/secret/of/the/tests"


class SeaweedFS:
    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        with ExitStack() as stack:
            taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            ports = [each.getsockname()[1] for each in taken]
        parts = "s3", "master", "volume", "filer"
        names = [f"-{part}.{port}" for port in ("port", "port.grpc") for part in parts]
        self._ports = [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
        self.endpoint = f"127.0.0.1:{ports[0]}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{self.endpoint}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.files = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            scheme="http",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )

    def start(self):
        options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port.iceberg=0"
        options += " -master.volumeSizeLimitMB=256 -volume.max=0 -volume.preStopSeconds=0"
        sockets = [f"-{part}.localSocket={self._folder / part}.sock" for part in ("filer", "s3")]
        command = [WEED, "server", "-dir=.", "-s3.config=s3.json", *options.split(), *self._ports]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, *sockets], cwd=self._folder, stdout=log, stderr=log
            )
        wait_for(self._takes_a_write, "SeaweedFS")
        return self

    def _takes_a_write(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        with suppress(OSError):
            self.files.create_dir("bucket")
            with self.files.open_output_stream("bucket/probe") as stream:
                stream.write(os.urandom(1 << 16))
            return True
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()

    def names(self, folder):
        found = self.files.get_file_info(fs.FileSelector(folder, allow_not_found=True))
        return {each.base_name for each in found}

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()
