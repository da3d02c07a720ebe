"""Timing a load, and printing what it cost."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from broker_load import drive
from measure import percentile


def cpu_clock(server):
    """Linux's clock for the whole process, which is far finer than the ticks in /proc."""
    return time.clock_gettime(~server.process.pid << 3 | 2)


def disk_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


@dataclass
class Run:
    count: int
    seconds: float
    latencies: list[float]
    server_cpu: float
    client_cpu: float

    @property
    def rate(self):
        return self.count / self.seconds

    @property
    def p99(self):
        return percentile(self.latencies, 0.99)

    def __str__(self):
        server, client = (cpu / self.count * 1e6 for cpu in (self.server_cpu, self.client_cpu))
        waits = f"p99 {self.p99 * 1000:.1f} ms, max {max(self.latencies) * 1000:.0f} ms"
        return f"{self.rate:,.0f}/s, {waits}, CPU each {server:.2f} µs (client {client:.2f})"


def timed(side, count, clients):
    server_cpu, client_cpu, began = cpu_clock(side.server), time.process_time(), time.perf_counter()
    latencies = drive(side.port, clients)
    seconds = time.perf_counter() - began
    return Run(count, seconds, latencies, cpu_clock(side.server) - server_cpu, time.process_time() - client_cpu)


def show(label, value, goal=None):
    print(f"  {label:<42} {value}" + (f"  [goal: {goal}]" if goal else ""))
