"""Limits as Slurm, systemd and container runtimes lay them out, in folders that stand for /sys."""

import psutil
import pytest
import torch

from rollout_grpc.core import machine
from tests.support.engines import SteppedEngine

MB = 1_000_000
V2_STAT = f"anon 5\ninactive_file {30 * MB}\nactive_file {10 * MB}\n"
V1_STAT = f"inactive_file 0\ntotal_inactive_file {30 * MB}\ntotal_active_file {10 * MB}\n"


def v2(folder, limit="max", quota="max", high="max"):
    values = {"memory.max": limit, "memory.high": high, "memory.current": 140 * MB}
    values |= {"memory.stat": V2_STAT, "cpu.max": f"{quota} 100000"}
    return {f"{folder}/{name}": value for name, value in values.items()}


LAYOUTS = {
    "a Slurm job's limit, above its step": (
        "0::/slurm/job_1/step_0",
        ["/ {}/all rw - cgroup2 cgroup2 rw"],
        v2("all/slurm/job_1", 500 * MB, 250_000) | v2("all/slurm/job_1/step_0"),
    ),
    "systemd's MemoryHigh": (
        "0::/user.slice/run.scope",
        ["/ {}/all rw shared:9 - cgroup2 cgroup2 rw"],
        v2("all/user.slice/run.scope", quota=200_000, high=500 * MB),
    ),
    "a container with its own cgroup namespace": (
        "0::/",
        ["/ {}/all ro - cgroup2 cgroup rw"],
        v2("all", 500 * MB, 200_000),
    ),
    "a container under cgroup v1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
        [
            "/docker/abc {}/memory ro - cgroup cgroup rw,memory",
            "/docker/abc {}/cpu ro - cgroup cgroup rw,cpu,cpuacct",
        ],
        {
            "memory/memory.limit_in_bytes": 500 * MB,
            "memory/memory.usage_in_bytes": 140 * MB,
            "memory/memory.stat": V1_STAT,
            "cpu/cpu.cfs_quota_us": 200_000,
            "cpu/cpu.cfs_period_us": 100_000,
        },
    ),
}


@pytest.fixture(params=LAYOUTS)
def limited(request, tmp_path, monkeypatch):
    membership, mounts, files = LAYOUTS[request.param]
    mountinfo = "\n".join(f"36 27 0:32 {mount.format(tmp_path)}" for mount in mounts)
    for name, content in (files | {"cgroup": membership, "mountinfo": mountinfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)


def test_the_cache_and_the_threads_fit_the_limits(limited, model_folder):
    assert (machine.available_memory(), machine.usable_cores()) == (400 * MB, 2)
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        engine = SteppedEngine(model_folder, threads=None, kv_cache_tokens=None)
    finally:
        torch.set_num_threads(before)
    assert "2 threads" in engine.parts.description
    assert "(0.10 GB)" in engine.parts.description


def test_without_cgroups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "PROC", tmp_path)
    assert machine.available_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.5)
