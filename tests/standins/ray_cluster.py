"""A real local Ray cluster whose nodes claim to be TPU hosts."""

import contextlib
import os
import tempfile
from unittest import mock

import ray
from ray.cluster_utils import Cluster

# Each node's slice, worker id, type and topology. Slice c lacks its second host.
NODES = [
    *((name, worker, "v5p-16", "2x2x2") for name in "ab" for worker in (0, 1)),
    ("c", 0, "v4-16", "2x2x2"),
    ("d", 0, "v6e-8", "2x4"),
]


@contextlib.contextmanager
def tpu_cluster(root):
    """Every node has a journal folder of its own under `root`. `.variables` let a command join."""
    short = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)  # for sockets
    private = {"HOME": str(root), "RAY_TMPDIR": short.name, "TPUOBS_SIDECAR": "0"}
    private |= {"TPUOBS_DIR": str(root / "head"), "TPU_LOG_DIR": "disabled"}
    with short:
        with mock.patch.dict(os.environ, private):
            cluster = Cluster()
            small = {"object_store_memory": 80 << 20, "include_dashboard": False}
            cluster.add_node(num_cpus=2, **small)
            for name, worker, accelerator, topology in NODES:
                variables = {
                    "TPU_NAME": name,
                    "TPU_WORKER_ID": str(worker),
                    "TPU_TOPOLOGY": topology,
                }
                variables |= {
                    "TPU_ACCELERATOR_TYPE": accelerator,
                    "TPUOBS_DIR": f"{root}/{name}{worker}",
                }
                with mock.patch.dict(os.environ, variables):
                    chips = 8 if accelerator == "v6e-8" else 4
                    cluster.add_node(num_cpus=1, resources={"TPU": chips}, wait=False, **small)
            cluster.wait_for_nodes(120)
            ray.init(cluster.address, log_to_driver=False)
        # `Cluster` turns token authentication on, whatever RAY_AUTH_MODE was.
        cluster.variables = {"RAY_ADDRESS": cluster.address, "RAY_AUTH_MODE": "token", "HOME": root}
        try:
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
