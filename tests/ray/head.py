"""A one-machine Ray cluster that talks to nothing outside. Prints its address, and runs until SIGTERM.

The caller sets RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, which keeps Ray on loopback on any system.
"""

import signal
import sys

import ray
from ray._private.node import Node

# Even with the dashboard and usage reports off, Ray 2.61 starts a process that asks the cloud
# metadata addresses where it is. Serve does not need that process.
Node.start_api_server = lambda *_, **__: None

context = ray.init(
    address="local",
    num_cpus=8,
    num_gpus=int(sys.argv[1]),  # Ray takes our word for it
    include_dashboard=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
    _temp_dir=sys.argv[2],
)
print("address", context.address_info["gcs_address"], flush=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
signal.pause()
