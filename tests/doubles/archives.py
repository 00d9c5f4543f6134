"""Archives of any size, written directly."""

import random
import time

from raykeeper.archive.catalog import summarise
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import ENDED, Seal, StreamRecord, WriterRecord, fingerprint
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.collect.record_buffer import MemoryStream, json_line


def some_id(*seed):
    return random.Random(repr(seed)).randbytes(28).hex()


def run_key(number, cluster="c"):
    return RunKey(cluster, f"session_2026-01-01_00-00-00_{number:06d}_1")


def add_node(
    store, run, number=0, *, workers=1, flushes=1, ended=None, sealed=True, text=b"", facts=None, notes=()
):
    """Each worker prints a line a flush. `notes` are channels, names and records. Give the workers' ids."""
    ensure_archive(store)
    now, node = time.time(), some_id(run, number)
    ended = ended or now
    writer = ArchiveWriter(store, run, node[:16])
    ids = [some_id(run, number, worker) for worker in range(workers)]
    role = "worker" if number else "head"
    life = {"writer": writer.id, "site": writer.site, "started": ended, "time": now, "beat": 10.0}
    life |= {"nodes": [{"id": node, "role": role}], "facts": facts or {}}
    contents = dict.fromkeys(ids, b"")
    for flush in range(flushes):
        builder = SegmentBuilder()
        for pid, worker in enumerate(ids):
            line, name = (
                b"line %d of %s\n%s" % (flush, worker.encode(), text),
                f"worker-{worker}-01000000-{pid}.out",
            )
            builder.add(worker[:16], len(contents[worker]), line, [])
            whole = contents[worker] = contents[worker] + line
            builder.streams.append(
                StreamRecord(
                    id=worker[:16],
                    writer=writer.id,
                    time=now + flush / 1e3,
                    born=pid,
                    name=name,
                    path=name,
                    modified=ended,
                    size=len(whole),
                    seen=len(whole),
                    fingerprint=fingerprint(
                        lambda at, count, whole=whole: whole[at : at + count], len(whole)
                    ),
                    ids={"worker": worker, "node": node, "job": "01000000"},
                )
            )
        for channel, name, record in notes if flush == 0 else ():
            MemoryStream(writer.id, channel, name).write(builder, json_line(record), now)
        last = WriterRecord(**life, seal=Seal(now, ENDED) if sealed and flush == flushes - 1 else None)
        builder.lives.append(last)
        writer.append(builder.finish())
    summary = summarise(last, builder.streams, flushes=flushes, gaps=0)
    summary.tables.update(jobs=[], departures=[], exits=[])
    writer.publish(summary)
    return ids
