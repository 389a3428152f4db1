"""The driver of a job that outlives its submitter: `python -m jobs.detached STORE JOB VERSION WHERE`.

Clients of every version start it this way, so these arguments must never change.
"""

import signal
import sys
from contextlib import AbstractContextManager, nullcontext

from cluster.errors import InputError, QuantfleetError
from cluster.ray_jobs import joined_cluster
from cluster.store.marker import connect_store
from jobs.running.execute import execute
from jobs.running.submission import our_version
from jobs.tracking.monitor import Display, without_secrets
from jobs.tracking.records import load_record


def main(store_uri: str, job: str, client_version: str, where: str) -> int:
    mismatch = None
    if client_version != our_version():
        mismatch = InputError(
            f"This client is quantfleet {client_version}, and the cluster has {our_version()}. "
            f"Install {our_version()} here, or update the cluster's image."
        )

    def join() -> AbstractContextManager[None]:
        if mismatch:
            raise mismatch
        return nullcontext() if where == "embedded" else joined_cluster()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        store = connect_store(store_uri)
        if (record := load_record(store, job)) is None:
            raise InputError(
                f"The cluster does not see the same store at {store_uri}. Use one that both can reach."
            )
        return execute(store, record, Display(), join_cluster=join).exit_code
    except QuantfleetError as error:
        # There is no record to write to. The client reads this from Ray's log of the job.
        print(f"On the cluster: {without_secrets(str(mismatch or error))}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:5]))
