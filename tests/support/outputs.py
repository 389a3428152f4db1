"""An output that joins bytes, notes each run in a folder, and fails on request."""

import os
import signal
import time
import uuid
from pathlib import Path

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.errors import InputError, OutOfMemory
from cluster.outputs import Output, Ref


class Joined(Value):
    blob: Blob


class Join(Output):
    stage = "join"

    name: str
    trace: str
    parts: tuple[Ref, ...] = ()
    fault: str | None = None
    faulty_runs: int = 99

    @classmethod
    def build(cls, batch, context):
        for output in batch:
            (Path(output.trace) / f"{output.name}.{uuid.uuid4().hex}").touch()
            if output.fault and runs(output.trace, output.name) <= output.faulty_runs:
                output.fail()
            parts = [context.blobs.get(context.load(part, Joined).blob) for part in output.parts]
            yield output, Joined(blob=context.blobs.put(b"".join(parts) + output.name.encode()))

    def fail(self):
        if self.fault == "slow":
            time.sleep(3)
            return
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
        raise {"bug": ZeroDivisionError, "input": InputError, "memory": OutOfMemory}[self.fault](
            "On request."
        )


def runs(trace, name):
    return len(list(Path(trace).glob(f"{name}.*")))
