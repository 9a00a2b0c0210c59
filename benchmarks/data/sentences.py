"""Stack Overflow's shape: 342,477 users and over 20 million sentences, in its six columns."""

from benchmarks.data.measure import counts, measured  # isort: skip (it notes the bare import first)

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from covey import data
from covey.data.columnar import WINDOW_BYTES

USERS, BATCH, POOL = 342_477, 1024, 100_000


def _sizes(scale: float) -> list[int]:
    sizes: list[int] = np.ceil(scale * np.random.default_rng(0).lognormal(3.6, 1.0, USERS)).astype(int).tolist()
    return sizes


def words(rng: np.random.Generator) -> np.ndarray:
    return np.array(["".join(map(chr, rng.integers(97, 123, length))) for length in rng.integers(2, 8, 10_000)])


def _rows() -> pa.RecordBatch:
    """Generated rows, of which each user gets a stretch."""
    rng = np.random.default_rng(0)
    known = words(rng)

    def texts(least: int, most: int, joint: str = " ") -> list[str]:
        return [joint.join(known[rng.integers(10_000, size=length)]) for length in rng.integers(least, most, POOL)]

    return pa.record_batch(
        {
            "creation_date": [f"2015-04-{day:02} 21:15:14 UTC" for day in rng.integers(1, 29, POOL)],
            "title": texts(3, 12),
            "tags": texts(1, 5, "|"),
            "tokens": texts(3, 25),
            "type": rng.choice(["question", "answer"], POOL).tolist(),
            "score": rng.integers(-10, 1000, POOL),
        }
    )


def users(scale: float) -> Iterator[tuple[str, dict[str, pa.Array]]]:
    rows = _rows()
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    for user, size in enumerate(_sizes(scale)):
        yield f"{user:08}", {name: column.slice(user * 7919 % (POOL - size), size) for name, column in columns.items()}


def write(folder: Path) -> dict[str, Any]:
    return measured(lambda: counts(data.write(folder / "sentences", users(1), overwrite=True)))


def write_tenth(folder: Path) -> dict[str, Any]:
    return measured(lambda: counts(data.write(folder / "sentences-tenth", users(0.1), overwrite=True)))


def _pooled_pass(path: Path) -> int:
    return sum(len(batch["tokens"]) for batch in data.open(path).pooled(BATCH, seed=1))


def pool(folder: Path) -> dict[str, Any]:
    return measured(lambda: {"rows": _pooled_pass(folder / "sentences")})


def pool_tenth(folder: Path) -> dict[str, Any]:
    return measured(lambda: {"rows": _pooled_pass(folder / "sentences-tenth")})


def _plain_pass(path: Path) -> int:
    """pyarrow alone: the file in order, and a buffer as large as Covey's shuffled with `take`."""
    rng, rows, held = np.random.default_rng(1), 0, []

    def shuffled() -> int:
        table = pa.Table.from_batches(held)
        held.clear()
        return sum(len(batch["tokens"]) for batch in table.take(rng.permutation(len(table))).to_batches(BATCH))

    with pa.OSFile(str(next(path.glob("*/rows.arrows")))) as file:
        start = 0
        for batch in pa.ipc.open_stream(file):
            held.append(batch)
            if file.tell() - start >= WINDOW_BYTES:
                rows, start = rows + shuffled(), file.tell()
    return rows + (shuffled() if held else 0)


def speed(folder: Path) -> dict[str, Any]:
    def timed(work: Any, *arguments: Any) -> tuple[Any, float]:
        began = time.perf_counter()
        return work(*arguments), time.perf_counter() - began

    path = folder / "sentences"
    store, opening = timed(data.open, path)
    users = [f"{user:08}" for user in np.random.default_rng(1).integers(USERS, size=2000)]
    reads = [timed(lambda own: list(store.batches(own, BATCH)), user)[1] for user in users]
    speeds = [
        [rows / seconds for rows, seconds in (timed(own, path) for own in (_pooled_pass, _plain_pass))]
        for _ in range(3)
    ]
    return {
        "open_ms": round(1000 * opening),
        "random_client_ms": round(1000 * median(reads), 2),
        "rows_per_second": round(median(ours for ours, _ in speeds)),
        "pyarrow_rows_per_second": round(median(plain for _, plain in speeds)),
        "ratio": round(median(ours / plain for ours, plain in speeds), 2),
    }


def write_parquet(folder: Path) -> dict[str, Any]:
    """As many rows, with their users in random order."""
    import pyarrow.parquet

    rows, owners = _rows(), np.random.default_rng(0).permutation(np.repeat(np.arange(USERS, dtype=np.int32), _sizes(1)))
    with pyarrow.parquet.ParquetWriter(
        folder / "sentences.parquet", rows.schema.append(pa.field("user", pa.string()))
    ) as file:
        for start in range(0, len(owners), POOL):
            users = pa.array(owners[start : start + POOL]).cast(pa.string())
            file.write_batch(rows[: len(users)].append_column("user", users))
    return {"rows": len(owners)}


def import_parquet(folder: Path) -> dict[str, Any]:
    return measured(lambda: counts(data.open(folder / "sentences.parquet", client="user")))
