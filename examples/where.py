"""Runs a task on each node of the cluster."""

import socket

import ray


@ray.remote
def host_name() -> str:
    return socket.gethostname()


ray.init()
for node in ray.nodes():
    there = {f"node:{node['NodeManagerAddress']}": 0.01}
    print(ray.get(host_name.options(resources=there).remote()), "has", node["Resources"]["CPU"], "CPUs")
