"""What this machine offers the process: cores and memory, within any container's limits."""

import ctypes
import math
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from castref_engine.cores import logical_processors, performance_cores, read_setting
from castref_engine.errors import CastrefError

MAX_THREADS = 1024
# With less than this to read for each token, a thread spends more at barriers than it saves.
_BYTES_PER_THREAD = 8 << 20
_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def default_threads(weight_bytes: int) -> int:
    """One thread a usable core, or fewer for a model too small to keep them busy."""
    return max(1, min(usable_cores(), weight_bytes // _BYTES_PER_THREAD))


def usable_cores() -> int:
    """The performance cores that the process may use."""
    return min(performance_cores(), _quota() or MAX_THREADS, MAX_THREADS)


def is_crowded(threads: int) -> bool:
    """Whether so many threads cannot all run at once."""
    return threads > min(logical_processors(), _quota() or MAX_THREADS)


def require_memory(task: str, size: int) -> None:
    """Refuse at the start what the system would kill halfway."""
    if size > (limit := memory_limit()):
        raise CastrefError(
            f"{task} needs about {size / 1e9:.1f} GB of memory, but this system allows {limit / 1e9:.1f} GB"
        )


def memory_limit() -> int:
    limits = [read_setting(group / "memory.max") for group in _control_groups()]
    limits += [read_setting(group / "memory.limit_in_bytes") for group in _control_groups("memory")]
    limits.append(str(psutil.virtual_memory().total))
    with suppress(ImportError):
        import resource  # which Windows lacks

        limits += [str(resource.getrlimit(kind)[0]) for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(int(limit) for limit in limits if limit.isdigit())


def release_heap() -> None:
    """Give freed memory back to the system. glibc would keep it, though weights never come from its heap."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _quota() -> int | None:
    """Whole cores' worth of CPU time that the process's control groups allow, if they set a limit."""
    pairs = [read_setting(group / "cpu.max").split() for group in _control_groups()]
    pairs += [
        [read_setting(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")] for group in _control_groups("cpu")
    ]
    shares = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    return max(1, math.floor(min(shares))) if shares else None


def _control_groups(controller: str = "") -> list[Path]:
    """The folders of this process's control group and of those above it: version 2's, or a version 1 controller's.

    Slurm limits a job in a group above its tasks' own. A container sees its group at the top, whatever its name.
    """
    own = Path()
    for line in read_setting(
        _OWN_GROUPS
    ).splitlines():  # "4:cpu,cpuacct:/slurm/job_7", or in version 2 "0::/user.slice"
        controllers, _, group = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
    return [_CGROUP / controller / group for group in (own, *own.parents)]
