"""Random writes, deletes, suspends, forks and snapshots of real sandboxes, against a model."""

import hashlib
import random

MOST_SANDBOXES = 3
NAMES = [f"file{number}" for number in range(6)]
# Without the guest's cache, which would answer for a disk that is wrong.
LIST = "sync; echo 3 > /proc/sys/vm/drop_caches; find . -type f -printf '%f\\n' | xargs -r md5sum"
FOLDER = "/home/user/model"


def output_of(box, command, **options):
    result = box.run(command, **options)
    assert result.exit_code == 0, result
    return result.text


def run_file_model(client, seed, steps, *, after_suspend=lambda: None):
    chance, boxes, snapshots = random.Random(seed), [], []

    def compare(box, files):
        listed = output_of(box, LIST, user="root", cwd=FOLDER).splitlines()
        wanted = {name: hashlib.md5(data).hexdigest() for name, data in files.items()}
        assert dict(reversed(line.split()) for line in listed) == wanted

    def add(box, files):
        compare(box, files)
        boxes.append((box, dict(files)))
        if len(boxes) > MOST_SANDBOXES:
            compare(*(gone := boxes.pop(chance.randrange(len(boxes)))))
            gone[0].delete()

    output_of(first := client.create(), ["mkdir", FOLDER])
    add(first, {})
    # Each kind is drawn once in every ten steps, so that a short run has them all.
    verbs = ["write"] * 4 + ["delete", "suspend", "suspend", "fork", "snapshot", "restore"]
    order = [verb for _ in range(0, steps, 10) for verb in chance.sample(verbs, 10)]
    for verb in ["write", "snapshot", *order]:
        box, files = chance.choice(boxes)
        if verb == "write":
            name, offset = chance.choice(NAMES), chance.randrange(4 << 20)
            data = chance.randbytes(chance.randrange(1, 2 << chance.randrange(9, 21)))
            options = [f"of={name}", f"seek={offset}", "oflag=seek_bytes", "conv=notrunc", "bs=1M"]
            output_of(box, ["dd", *options], stdin=data, cwd=FOLDER)
            old = files.get(name, b"").ljust(offset, b"\0")
            files[name] = old[:offset] + data + old[offset + len(data) :]
        elif verb == "delete" and files:
            del files[name := chance.choice(sorted(files))]
            output_of(box, ["rm", name], cwd=FOLDER)
        elif verb == "suspend":
            box.suspend()
            after_suspend()
            compare(box, files)
        elif verb == "fork":
            add(box.fork()[0], files)
        elif verb == "snapshot":
            snapshots.append((box.snapshot().id, dict(files)))
        elif verb == "restore":
            snapshot_id, kept = chance.choice(snapshots)
            add(client.create(snapshot=snapshot_id), kept)
    for box, files in boxes:
        compare(box, files)
        box.delete()
    for number, (snapshot_id, files) in enumerate(snapshots, start=1):
        # The last one's disk alone, without the memory that knows it.
        with client.create(snapshot=snapshot_id, cold=number == len(snapshots)) as box:
            compare(box, files)
        client.snapshots.delete(snapshot_id)
