"""A container's limits, as both versions of control groups state them."""

import os

import psutil
import pytest
import torch

from drafthead.utils import limits

GROUPS = {
    "version 2, limited above": (
        "0::/pod/box\n",
        {"pod/memory.max": "1000", "pod/box/memory.max": "max", "pod/box/cpu.max": "350000 100000"},
    ),
    "version 2, in a namespace": ("0::/\n", {"memory.max": "1000\n", "cpu.max": "300000 100000\n"}),
    "version 1, whose own folder is not mounted": (
        "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n1:name=systemd:/docker/1\n",
        {
            "memory/memory.limit_in_bytes": "1000",
            "cpu/cpu.cfs_quota_us": "150000",
            "cpu/cpu.cfs_period_us": "50000",
        },
    ),
}
UNLIMITED = {"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(own, files):
        for name, content in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return enter


@pytest.mark.parametrize("name", GROUPS)
def test_the_groups_limits_are_the_machines(container, name):
    container(*GROUPS[name])
    assert (limits.memory_limit(), limits.cpu_limit()) == (1000, 3)


def test_without_limits_the_host_and_the_affinity_count(container):
    container("0::/\n4:cpu:/\n", UNLIMITED)
    assert (limits.memory_limit(), limits.cpu_limit()) == (psutil.virtual_memory().total, 64)


@pytest.mark.parametrize(("variable", "expected"), [("", 3), ("5", 5)])
def test_threads_keep_to_the_quota_unless_their_number_is_set(
    container, monkeypatch, request, variable, expected
):
    container(*GROUPS["version 2, in a namespace"])
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(5)
    limits.limit_threads()
    assert torch.get_num_threads() == expected
