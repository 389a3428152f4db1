"""Running jobs as a user does, and reading what they leave."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from gguf import GGUFReader
from typer.testing import CliRunner

from cluster.store import open_store
from jobs import Manifest
from jobs.cli import app

COMMAND = [sys.executable, "-m", "jobs"]
DATA_FREE = {"method": "rtn", "eval_tokens": 0}


def cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def cli_json(*arguments, exit_code=0):
    result = cli(*arguments, "--json")
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout)


def process(*arguments, env=None, cwd=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd, timeout=600
    )


def imported_by(run):
    """For a process that had PYTHONPROFILEIMPORTTIME set."""
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def manifest_of(release):
    return open_store(release).load("release-manifest.json", Manifest)


def release_digests(release):
    """Of the files as they are in the store, after checking them against the manifest."""
    store, manifest = open_store(release), manifest_of(release)
    files = [file for variant in manifest.variants for file in variant.files]
    digests = {file.path: hashlib.sha256(store.read(file.path)).hexdigest() for file in files}
    assert digests == {file.path: file.sha256 for file in files}
    return digests


def published(store):
    keys = (entry.key for entry in open_store(str(store)).entries("releases"))
    return [key for key in keys if key.endswith(("/release-manifest.json", "/latest.json"))]


def gguf_tensors(path):
    return {tensor.name: tensor for tensor in GGUFReader(Path(path)).tensors}


def gguf_bytes(path):
    return {name: t.data.tobytes() for name, t in gguf_tensors(path).items()}


def gguf_types(path):
    return {name: tensor.tensor_type.name for name, tensor in gguf_tensors(path).items()}


def gguf_field(path, key):
    return GGUFReader(Path(path)).fields[key].contents()
