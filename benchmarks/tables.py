"""Scores a Parquet file with `headrace run --batch`, beside the model's own rate. Linux only.

It takes a click model that make_served.py has saved, and makes the rows from its requests.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from streams import requests_of
from timing import in_new_process, timed_round

import headrace

_BATCH, _ROW_GROUP = 256, 50_000


def records_of(folder: Path) -> np.ndarray:
    return np.concatenate([request["examples"] for request in requests_of(folder)])


def own_rate(folder: Path) -> float:
    model, records = headrace.load(folder / "model"), records_of(folder)
    batches = records[: len(records) // _BATCH * _BATCH].reshape(-1, _BATCH)
    rounds = (timed_round(lambda: [model(examples=x) for x in batches])[0] for _ in range(5))
    return batches.size / float(np.median([*rounds]))


def write(folder: Path, path: Path, rows: int) -> None:
    """A feature that never has several values is a plain column, with nulls where it is missing."""
    import tensorflow as tf

    records = records_of(folder)
    columns = defaultdict[str, list[list[object]]](lambda: [[]] * len(records))
    for number, record in enumerate(records):
        for key, feature in tf.train.Example.FromString(record).features.feature.items():
            columns[key][number] = [*getattr(feature, feature.WhichOneof("kind")).value]
    table = pa.table(
        {
            key: cells if max(map(len, cells)) > 1 else [x[0] if x else None for x in cells]
            for key, cells in columns.items()
        }
    )
    random = np.random.default_rng(0)
    with pq.ParquetWriter(path, table.schema.append(pa.field("row", pa.int64()))) as writer:
        for start in range(0, rows, _ROW_GROUP):
            numbers = np.arange(start, min(start + _ROW_GROUP, rows))
            group = table.take(random.integers(len(table), size=len(numbers)))
            writer.write_table(group.append_column("row", [numbers]))


def score(model: Path, path: Path) -> tuple[float, float]:
    """The seconds that the whole command takes, and its peak memory in MB."""
    options = (
        "--batch",
        path,
        f"--batch-size={_BATCH}",
        "--keep-columns=row",
        "-o",
        f"{path}.parquet",
    )
    command = [sys.executable, "-m", "headrace", "run", str(model), *map(str, options)]
    start, silent = time.perf_counter(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(
        os.posix_spawn(command[0], command, os.environ, file_actions=silent), 0
    )
    if status:
        raise SystemExit("the command failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="such as build/served/features/clicks_by_layers")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    folder = arguments.folder
    with tempfile.TemporaryDirectory() as scratch:
        for rows in arguments.rows // 10, arguments.rows:
            in_new_process(write, folder, path := Path(scratch, str(rows)), rows)
            if rows < arguments.rows:
                score(folder / "model", path)  # to fill the disk cache
            seconds, megabytes = score(folder / "model", path)
            own, rate = in_new_process(own_rate, folder), rows / seconds
            share = f"{rate / own:.2f}x the model's own {own:,.0f}"
            print(f"{rows:9,} rows: {rate:,.0f} a second ({share}), {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
