"""What the benchmarks share: readings from /proc, a world to run in, options and tables."""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness import BINARIES, ROOT, World

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def _status_bytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * KIB


def rss(pid):
    """Resident memory, in bytes."""
    return _status_bytes(pid, "VmRSS")


def peak_rss(pid):
    """The most resident memory since the start, or since `reset_peak_rss`."""
    return _status_bytes(pid, "VmHWM")


def reset_peak_rss(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_seconds(*pids):
    """User and system time of these processes and all their descendants."""
    children, ticks = {}, {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            children.setdefault(int(fields[1]), []).append(pid)
            ticks[pid] = sum(map(int, fields[11:15]))
    family = list(pids)
    for pid in family:
        family += children.get(pid, [])
    return sum(ticks[pid] for pid in family) / os.sysconf("SC_CLK_TCK")


@contextmanager
def new_world():
    """Under target/, since a temporary folder may be in memory, where syncing costs nothing."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "target") as folder, ExitStack() as exits:
        yield World(Path(folder), exits)


def add_choice(parser, flag, names):
    """An option that takes some of `names`, with commas between, and by default all of them."""

    def parse(text):
        if unknown := set(text.split(",")) - set(names):
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))} is not one of {', '.join(names)}")
        return text.split(",")

    parser.add_argument(flag, type=parse, default=list(names), metavar="A,B", help=f"any of: {', '.join(names)}")


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def spread(values):
    """From the least to the greatest, as a share of the median."""
    middle = statistics.median(values)
    return f"{(max(values) - min(values)) / middle:.0%}" if len(values) > 1 and middle else "-"


def print_machine():
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f} at the start, binaries in {BINARIES}")


def print_table(title, header, rows):
    """As Markdown. Numbers get three significant digits, or all those before the point."""

    def show(cell):
        if isinstance(cell, int | float):
            return f"{cell:,.0f}" if isinstance(cell, int) or abs(cell) >= 99.95 else f"{cell:#.3g}"
        return str(cell)

    lines = [list(map(show, row)) for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"\n{title}\n")
    for first, *rest in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |")


def run_scenarios(scenarios, options):
    """Each runs in a world of its own. One that fails does not stop the rest, but fails the run."""
    print_machine()
    failed = []
    for name in options.scenarios:
        print(f"\n{name}")
        began = time.monotonic()
        try:
            with new_world() as world:
                scenarios[name](world, options)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"  took {time.monotonic() - began:.0f} s")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
