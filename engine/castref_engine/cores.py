"""The machine's processors. A core's second thread adds no bandwidth, and an efficiency core holds up each barrier."""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import psutil

_DEVICES = Path("/sys/devices")
_LEAST_CAPACITY = 0.6  # of the fastest core's. ARM's little cores have under a half, and its middle ones over 0.7


def logical_processors() -> int:
    """Those that the process may use."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def performance_cores() -> int:
    """Physical ones that the process may use, or else efficiency cores if it has no others. psutil knows no kinds."""
    own = {"linux": _on_linux, "darwin": _on_macos, "win32": _on_windows}.get(sys.platform, int)()
    return min(own or psutil.cpu_count(logical=False) or 1, logical_processors())


def read_setting(path: Path) -> str:
    """The text of one of Linux's files, or none."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def sysctl(name: str) -> str:
    """One of macOS's values, or none."""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()


def _on_linux() -> int:
    folders = {cpu: _DEVICES / f"system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    spans = (span.partition("-") for span in read_setting(_DEVICES / "cpu_core/cpus").split(",") if span)
    on_intel = {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)} & folders.keys()
    capacities = {cpu: int(read_setting(folder / "cpu_capacity") or 1) for cpu, folder in folders.items()}
    fast = on_intel or {cpu for cpu, own in capacities.items() if own >= _LEAST_CAPACITY * max(capacities.values())}
    return len({read_setting(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in fast})


def _on_macos() -> int:
    levels = [f"hw.perflevel{level}" for level in range(int(sysctl("hw.nperflevels") or 0))]
    return sum(int(sysctl(f"{each}.physicalcpu") or 0) for each in levels if sysctl(f"{each}.name") != "Efficiency")


def _on_windows() -> int:
    """Each core has a record, which starts with its kind, its size, flags and a class. The lowest is the slowest."""
    records, classes = _core_records(), []
    while records:
        _, size, _, efficiency = struct.unpack_from("IIBB", records)
        classes.append(efficiency)
        records = records[size:]
    return sum(each > min(classes) for each in classes) or len(classes)


def _core_records() -> bytes:
    query = ctypes.windll.kernel32.GetLogicalProcessorInformationEx  # type: ignore[attr-defined]
    size = ctypes.c_uint32(0)
    query(0, None, ctypes.byref(size))  # the first asks for cores
    records = ctypes.create_string_buffer(size.value)
    return records.raw if query(0, records, ctypes.byref(size)) else b""
