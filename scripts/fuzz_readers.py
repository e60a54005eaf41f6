"""Feeds mutated files to `read_trace`, which must return a trace or raise `TraceError`.

    python scripts/fuzz_readers.py [--seconds 60] [--seed 0] [FILE ...]

Each sample is fuzzed for that long. The samples are those in tests/data/traces, snapshots and
profiler traces, or else the files given. Inputs that break the rule are saved in build/fuzz.
"""

import argparse
import random
import re
import sys
import time
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path

from jitalloc import TraceError, read_trace
from jitalloc.files.source import Source

ROOT = Path(__file__).resolve().parent.parent
SLOW_SECONDS = 10

_NUMBERS = [0, 1, -1, 64, 256, 2**31, 2**50, 2**50 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 10**30]
_WORDS = [*(b"%d" % n for n in _NUMBERS), *(b"%#x" % n for n in _NUMBERS), b"9" * 5000, b"1e99"]
_WORDS += [b"", b"nan", b"(nil)", b"1.5", b"4,096", b"1.000", b"2KiB", b"null", b"[]", b"{}"]
_WORDS += [b'"', b",", b";", b"\n", b"\r", b"\0", b"\xff", "\u0663\u00b2".encode(), b"(", b")"]
_WORD = re.compile(rb"[\w.]+")


def mutate(data: bytes, rng: random.Random) -> bytes:
    """The data with one change to its bytes, words or lines."""
    at, kind = rng.randrange(len(data) + 1), rng.randrange(9)
    if kind == 0:
        return data[:at] if rng.random() < 0.5 else data[at:]
    if kind == 1:
        return data[:at] + rng.randbytes(1) + data[at + 1 :]
    if kind == 2:
        return data[:at] + rng.choice(_WORDS) + data[at + rng.randrange(4) :]
    if kind < 6:
        pattern = _WORD if kind == 3 else re.compile(rb"\b\d\w*")
        word, other = (pattern.search(data, start) for start in (at, rng.randrange(len(data) + 1)))
        new = other[0] if other and rng.random() < 0.4 else rng.choice(_WORDS)
        return data[: word.start()] + new + data[word.end() :] if word else data
    lines = data.split(b"\n")
    first = rng.randrange(len(lines))
    moved = lines[first : first + rng.randint(1, 4)]
    if kind != 6:
        del lines[first : first + len(moved)]
    if kind != 7:
        to = rng.randrange(len(lines) + 1)
        lines[to:to] = moved
    return b"\n".join(lines)


def samples(paths: Iterable[Path] = ()) -> dict[str, bytes]:
    """The unpacked bytes of each file or, with none given, of a sample of each format."""
    found = {}
    for path in paths or sorted((ROOT / "tests/data/traces").glob("*.*")):
        with Source(path) as source:
            found[path.name] = source.read()
    if not paths:
        from tests.formats.test_torch_fuzz import KINDS

        found |= {kind: dump(data, random.Random(0)) for kind, (data, dump) in KINDS.items()}
    return found


def mutants(original: bytes, seed: int) -> Iterator[bytes]:
    """Endless changed copies, the same for the same seed."""
    rng = random.Random(seed)
    while True:
        data = original
        for _ in range(rng.choice([1, 1, 2, 4, 12])):
            data = mutate(data, rng)
        yield data


def fault(data: bytes) -> str:
    """How reading this breaks the rule; empty if it does not."""
    try:
        read_trace(BytesIO(data))
    except TraceError as error:
        return f"a message of several lines: {error!r}" if "\n" in str(error) else ""
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    findings = ROOT / "build" / "fuzz"
    findings.mkdir(parents=True, exist_ok=True)
    seen = set()
    for name, sample in samples(options.files).items():
        end, runs = time.monotonic() + options.seconds, 0
        for runs, data in enumerate(mutants(sample, options.seed), 1):
            (latest := findings / f"latest-{options.seed}").write_bytes(data)  # in case of a crash
            start = time.monotonic()
            problem = fault(data) or ("slow" if time.monotonic() > start + SLOW_SECONDS else "")
            if problem and (kind := (name, re.sub(r"\d+", "", problem)[:40])) not in seen:
                seen.add(kind)
                print(f"{latest.replace(findings / f'{name}-{runs}')}: {problem}")
            if time.monotonic() > end:
                break
        print(f"{name}: {runs:,} inputs", flush=True)
    return bool(seen)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    sys.exit(main())
