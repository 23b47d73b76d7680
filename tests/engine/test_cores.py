"""The cores, memory and instructions that each system reports, from its own forms of them."""

import ctypes
import os
import struct
import sys
from types import SimpleNamespace

import psutil
import pytest

from castref_engine import cores, host
from castref_engine.cpu.simd import processor
from castref_engine.cpu.simd.target import HOST


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """Describes a machine by each processor's core and capacity."""

    def describe(processors, usable=None, on_intel=""):
        files = {"cpu_core/cpus": on_intel}
        for cpu, (core, capacity) in enumerate(processors):
            files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = core
            files[f"system/cpu/cpu{cpu}/cpu_capacity"] = capacity
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        usable = set(usable or range(len(processors)))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: usable, raising=False)
        for module in (cores, host):
            monkeypatch.setattr(module, "logical_processors", lambda: len(usable))
        monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="linux"))
        monkeypatch.setattr(cores, "_DEVICES", tmp_path)
        monkeypatch.setattr(host, "_CGROUP", tmp_path)

    return describe


HYBRID = [(cpu // 2, 1024) for cpu in range(12)] + [(cpu, 770) for cpu in range(12, 20)]


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"processors": HYBRID, "on_intel": "0-10,11"}, 6),
        ({"processors": HYBRID, "on_intel": "0-11", "usable": range(14, 17)}, 3),
        ({"processors": list(enumerate([400] * 4 + [850] * 3 + [1024]))}, 4),
        ({"processors": [(cpu, "") for cpu in range(5)]}, 5),
    ],
)
def test_linux_s_efficiency_cores_are_left_out(linux, machine, expected):
    linux(**machine)
    assert host.usable_cores() == expected


def test_default_threads_follow_cores_quota_and_size_and_crowding_follows_processors(linux, tmp_path):
    linux([(cpu % 8, 1024) for cpu in range(16)])
    assert [host.default_threads(size) for size in (10**3, 3 * 10**7, 10**10)] == [1, 3, 8]
    assert [host.is_crowded(threads) for threads in (16, 17)] == [False, True]
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    assert (host.default_threads(10**10), host.is_crowded(3), host.memory_limit()) == (2, True, 10**6)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 4)],
)
def test_every_tier_of_a_mac_counts_but_its_efficiency_cores(monkeypatch, levels, expected):
    values = {"hw.nperflevels": str(len(levels) or "")}
    for level, (name, count) in enumerate(levels.items()):
        values |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": str(count)}
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cores, "sysctl", values.get)
    monkeypatch.setattr(cores, "logical_processors", lambda: 99)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 4)
    assert cores.performance_cores() == expected


@pytest.mark.parametrize(("classes", "expected"), [([0] * 8, 8), ([1] * 6 + [0] * 8, 6), ([2, 1, 1, 0], 3)])
def test_windows_s_slowest_class_of_cores_is_left_out(monkeypatch, classes, expected):
    records = b"".join(struct.pack("IIBB38x", 0, 48, 0, each) for each in classes)
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(cores, "_core_records", lambda: records)
    monkeypatch.setattr(cores, "logical_processors", lambda: 99)
    assert cores.performance_cores() == expected


def test_this_system_tells_its_cores_and_its_memory():
    assert 1 <= cores.performance_cores() <= cores.logical_processors() <= os.cpu_count()
    assert 10**8 < host.memory_limit() <= psutil.virtual_memory().total
    if sys.platform == "win32":
        assert cores._on_windows()


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_each_system_is_asked_for_arm_s_features(monkeypatch, platform):
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda number: number == 43)
    libc = SimpleNamespace(getauxval=lambda word: (word.value == 16) << 20)
    fake = SimpleNamespace(windll=SimpleNamespace(kernel32=kernel32), CDLL=lambda name: libc, c_ulong=ctypes.c_ulong)
    monkeypatch.setattr(processor, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(processor, "ctypes", fake)
    monkeypatch.setattr(processor, "sysctl", lambda name: str(int(name == "hw.optional.arm.FEAT_DotProd")))
    assert processor.arm_features() == ["dotprod"]


@pytest.mark.skipif("CASTREF_EXPECTED_TARGET" not in os.environ, reason="the processor is not known")
def test_the_target_is_the_one_for_this_processor():
    assert HOST.name == os.environ["CASTREF_EXPECTED_TARGET"]


def test_slurm_s_version_1_limits_are_found_above_the_process_s_own_group(tmp_path, monkeypatch):
    files = {"own": "5:memory:/slurm/job_7/task_0\n3:cpu,cpuacct:/slurm/job_8\n1:name=systemd:/other\n"}
    files |= {"memory/slurm/job_7/memory.limit_in_bytes": 10**6, "memory/other/memory.limit_in_bytes": 10}
    files |= {"cpu/slurm/job_8/cpu.cfs_quota_us": 300_000, "cpu/slurm/job_8/cpu.cfs_period_us": 100_000}
    files |= {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "performance_cores", lambda: 8)
    assert (host.usable_cores(), host.memory_limit()) == (3, 10**6)
