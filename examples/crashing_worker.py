"""An ordinary Ray program, with a bug in native code that kills one of its workers."""

import ctypes

import ray


@ray.remote(max_retries=0)
def train(shard: int) -> int:
    print(f"loading shard {shard}")
    if shard == 2:
        ctypes.string_at(0)  # Reads address 0.
    return shard


ray.init(log_to_driver=False)
for shard in range(3):
    print(f"shard {ray.get(train.remote(shard))} is done")
