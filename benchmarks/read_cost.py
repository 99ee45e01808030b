"""The processor time that reads cost at V4.1's sizes. Needs 2 GiB of disk."""

import argparse
import os
import resource
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from dsv41_stream.engram.tables import SCALES_LAST, RowTable
from dsv41_stream.expert_store.files import Extent, ModelFile
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.expert_store.rows import RowCache

PART = 3 << 20  # about a third of an expert
ROW_BYTES = 264
ROWS_PER_TOKEN = 24  # in one table


def cost(work: Callable[[], object], count: int) -> str:
    """Microseconds for each of `count`, in all threads."""
    before = resource.getrusage(resource.RUSAGE_SELF)
    work()
    after = resource.getrusage(resource.RUSAGE_SELF)
    user = (after.ru_utime - before.ru_utime) / count * 1e6
    system = (after.ru_stime - before.ru_stime) / count * 1e6
    return f"{user:.2f} + {system:.2f}"


def measure(file: ModelFile, misses: int) -> list[str]:
    rng = np.random.default_rng(0)
    table = RowTable(Extent(file, 0, file.size), file.size // ROW_BYTES, 256, SCALES_LAST)
    ids = rng.integers(table.rows, size=(misses, ROWS_PER_TOKEN))
    rooms = allocate(3 * PART).reshape(3, PART)
    rooms[:] = 1
    with closing(FileReader()) as reader:
        cache = RowCache(table.extent, ROW_BYTES, 1, reader)
        raw = cache.gather(ids[:32].reshape(-1))

        def miss() -> None:
            for pages in rng.integers((file.size - PART) // PAGE, size=(misses, 3)).tolist():
                parts = [Extent(file, page * PAGE, PART) for page in pages]
                for read in list(map(reader.submit, parts, rooms)):
                    read.result()

        def decode_all() -> None:
            for _ in range(misses):
                table.decode(raw)

        return [
            cost(miss, misses),
            cost(lambda: cache.gather(ids.reshape(-1)), ids.size),
            cost(decode_all, misses * len(raw)),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the drive to measure")
    parser.add_argument("--mebibytes", type=int, default=2048)
    parser.add_argument("--misses", type=int, default=2048)
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile(dir=args.folder) as out:
        piece = np.random.default_rng(0).integers(120, size=1 << 20, dtype=np.uint8)
        for _ in range(args.mebibytes):
            out.write(piece.data)
        out.flush()
        os.fsync(out.fileno())
        with closing(ModelFile(Path(out.name))) as file:
            file.check_unchanged()
            file.drop_pages(0, file.size)
            print("| Read an expert | Read a row | Decode a row |")
            print("|---|---|---|")
            print(f"| {' | '.join(measure(file, args.misses))} |")
            print("In µs, user + kernel.")


if __name__ == "__main__":
    main()
