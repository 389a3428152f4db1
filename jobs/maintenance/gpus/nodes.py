"""Reaches every GPU node. On a cluster, the Jobs API runs this module, whose last line is its report."""

import secrets
import time

from pydantic import ValidationError

from cluster.errors import QuantfleetError
from cluster.ray_jobs import RayJobs, joined_cluster
from jobs.maintenance.gpus.report import ClusterReport, NodeReport

_LIMIT_SECONDS = 1800  # A node may have to start, pull the image and compile every kernel.
_CLUSTER = "the cluster"


def _examine_here() -> NodeReport:
    from jobs.maintenance.gpus.node import (
        examine_node,
    )  # Neither a cluster's client nor its head needs torch.

    return examine_node()


def _examine_from_the_head() -> ClusterReport:
    from cluster.gpu_nodes import on_each_gpu_node

    with joined_cluster():
        outcomes = on_each_gpu_node(_examine_here, _LIMIT_SECONDS)
    reports = [
        NodeReport(node=node, error=found)
        if isinstance(found, str)
        else found.model_copy(update={"node": node})
        for node, found in outcomes.items()
    ]
    no_gpu = "No node has a GPU that Ray knows of. Add one, and check nvidia-smi on it."
    return ClusterReport(nodes=reports or [NodeReport(node=_CLUSTER, error=no_gpu)])


def _examine_cluster(cluster: RayJobs) -> list[NodeReport]:
    job = f"quantfleet-doctor-{secrets.token_hex(6)}"
    cluster.submit(job, ["-P", "-m", __name__])
    while (end := cluster.driver_end(job)) is None:
        time.sleep(0.5)
    try:
        return ClusterReport.model_validate_json(end.last_words, extra="ignore").nodes
    except ValidationError:
        raise QuantfleetError(
            f"Ray's job {job} gave no report. Check that the cluster has this version of quantfleet. "
            f"Its last words were: {end.last_words}"
        ) from None


def examine_gpu_nodes(cluster_address: str | None) -> list[NodeReport]:
    if cluster_address is None:
        return [_examine_here()]
    try:
        return _examine_cluster(RayJobs(cluster_address))
    except QuantfleetError as error:
        return [NodeReport(node=_CLUSTER, error=str(error))]


if __name__ == "__main__":
    print(_examine_from_the_head().model_dump_json())
