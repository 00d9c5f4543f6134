"""Makes the dumps in `flight_dumps/` with Gloo. It needs PyTorch. Run three at once, as CASE RANK STORE."""

import contextlib
import datetime
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def step(number):
    tensor = torch.ones(4)
    if number == 1 and rank:
        dist.all_reduce(tensor, group=pair)
    if (number, rank, case) == (2, 1, "skip"):
        time.sleep(4)
    elif (number, rank, case) == (2, 1, "other"):
        dist.broadcast(tensor, 0)
    else:
        dist.all_reduce(tensor)


def moved(found):
    path = b"/env/site-packages/" + found[1] if found[1] else b"/home/ada/train.py"
    return b"X" + len(path).to_bytes(4, "little") + path


case, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[3]}", rank=rank, world_size=3)
pair = dist.new_group([1, 2])
dist.barrier()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
with contextlib.suppress(RuntimeError):
    for number in range(3):
        step(number)
time.sleep(1)
dump = torch._C._distributed_c10d._dump_fr_trace()
dump = re.sub(rb"(?s)X.\0\0\0/[\w/.-]*?(?:(torch/[\w/]+\.py)|_dumps\.py)", moved, dump)
(Path(__file__).with_name("flight_dumps") / f"{case}_{rank}").write_bytes(dump)
os._exit(0)
