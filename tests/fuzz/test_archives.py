"""Damaged archives, and sound ones that say absurd things."""

import json
import struct

import zstandard

from tests.fuzz.mutations import rounds, spoil_bytes, spoil_record


def _rewritten(chance, data):
    """A segment's index or a summary, changed, with checksums and sizes that agree."""

    def changed(packed):
        record = spoil_record(chance, json.loads(zstandard.decompress(packed)), chance.choice([1, 1, 3]))
        return zstandard.compress(json.dumps(record).encode())

    if not data.endswith(b"raykeep\n"):
        return changed(data)
    (size,) = struct.unpack("<I", data[-16:-12])
    index = changed(data[-16 - size : -16])
    header = struct.pack("<II", 0x184D2A5B, len(index) + 16)
    return data[: -24 - size] + header + index + struct.pack("<I", len(index)) + data[-12:]


def _try_spoiled(spoil, count, scene, trials, fresh):
    for trials.case, chance in rounds(count):
        archive = fresh("archive", scene.archive)
        path = chance.choice(sorted(archive.rglob("*.zst")))
        path.write_bytes(spoil(chance, path.read_bytes()))
        trials.read(archive, chance)
        trials.run("compact", "--silent-for", "1h", "--archive", archive)
    trials.check()
    assert {0, 1} <= trials.statuses


def test_damaged_objects(scene, trials, fresh):
    _try_spoiled(spoil_bytes, 10, scene, trials, fresh)


def test_well_formed_objects_with_absurd_values(scene, trials, fresh):
    _try_spoiled(_rewritten, 30, scene, trials, fresh)
