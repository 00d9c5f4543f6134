"""Dumps of PyTorch's flight recorder: real ones from Gloo, and made ones in the form that NCCL gives."""

import pickle
from pathlib import Path

import zstandard

from raykeeper.records.flight_dumps import FlightDump

BEGAN = 1_800_000_000
_REAL = Path(__file__).parents[1] / "samples/flight_dumps"


def gloo_pickle(case, rank):
    """Rank 1 of 3 does not make the last call (`skip`), makes another (`other`), or makes it (`fine`)."""
    return (_REAL / f"{case}_{rank}").read_bytes()


def nccl_entry(number, name="all_reduce", *, group="0", is_open=False, size=4, line=7, began=BEGAN, **more):
    return {
        "frames": [
            {"name": "enqueue", "filename": "ProcessGroupNCCL.cpp", "line": 0},
            {"name": name, "filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 1},
            {"name": "step", "filename": "/home/ada/train.py", "line": line},
        ],
        "process_group": (group, "default_pg" if group == "0" else "mesh_tp"),
        "collective_seq_id": number,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": int(began * 10**9) + number * 1000,
        "input_sizes": [[size]],
        "state": "scheduled" if is_open else "completed",
        "retired": not is_open,
        "timeout_ms": 600_000,
        "is_p2p": False,
        **more,
    }


def nccl_pickle(*entries, groups=None):
    config = {name: {"ranks": str(ranks)} for name, ranks in (groups or {"0": [0, 1, 2]}).items()}
    return pickle.dumps({"version": "2.10", "pg_config": config, "entries": list(entries)}, 2)


def dump_of(rank, data, time=BEGAN + 601, *, is_own=True):
    """Its process's pid is its rank, as `add_node` numbers its workers."""
    return FlightDump(time, f"trace_{rank}", rank, rank, is_own, zstandard.compress(data))
