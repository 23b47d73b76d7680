"""What this machine offers the process: cores and memory, within any container's limits."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from castref_engine.errors import CastrefError

MAX_THREADS = 1024
# With less than this to read for each token, a thread spends more at barriers than it saves.
_BYTES_PER_THREAD = 8 << 20
_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def default_threads(weight_bytes: int) -> int:
    """One thread a usable core, or fewer for a model too small to keep them busy."""
    return max(1, min(usable_cores(), weight_bytes // _BYTES_PER_THREAD))


def usable_cores() -> int:
    """Physical cores that the process may use: a core's second thread adds no memory bandwidth."""
    return min(_physical_cores(), _quota() or MAX_THREADS, MAX_THREADS)


def require_memory(task: str, size: int) -> None:
    """Refuse at the start what the system would kill halfway."""
    if (limit := memory_limit()) and size > limit:
        raise CastrefError(
            f"{task} needs about {size / 1e9:.1f} GB of memory, but this system allows {limit / 1e9:.1f} GB"
        )


def memory_limit() -> int | None:
    limits = [_read(group / "memory.max") for group in _control_groups()]
    limits += [_read(group / "memory.limit_in_bytes") for group in _control_groups("memory")]
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")))
    with suppress(ImportError):
        import resource  # nor this

        limits += [str(resource.getrlimit(kind)[0]) for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def _physical_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
        return len({_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    if sys.platform == "darwin":  # efficiency cores would hold the others up at every barrier
        for key in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
            answer = subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True, check=False).stdout
            if answer.strip().isdigit():
                return int(answer)
    return max(1, (os.cpu_count() or 1) // 2)  # no topology to read, so assume two threads a core


def _quota() -> int | None:
    """Whole cores' worth of CPU time that the process's control groups allow, if they set a limit."""
    pairs = [_read(group / "cpu.max").split() for group in _control_groups()]
    pairs += [[_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")] for group in _control_groups("cpu")]
    shares = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    return max(1, math.floor(min(shares))) if shares else None


def _control_groups(controller: str = "") -> list[Path]:
    """The folders of this process's control group and of those above it: version 2's, or a version 1 controller's.

    Slurm limits a job in a group above its tasks' own. A container sees its group at the top, whatever its name.
    """
    own = Path()
    for line in _read(_OWN_GROUPS).splitlines():  # "4:cpu,cpuacct:/slurm/job_7", or in version 2 "0::/user.slice"
        controllers, _, group = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
    return [_CGROUP / controller / group for group in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
