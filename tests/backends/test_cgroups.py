import pytest

from tensorfold.backends.cgroups import cpu_quota_cores, memory_room_bytes

V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "groups/pod/app/cpu.max": "max 100000\n",
    "groups/pod/cpu.max": "150000 100000\n",
    "groups/pod/app/memory.max": "max\n",
    "groups/pod/memory.max": "5000\n",
    "groups/pod/memory.current": "3000\n",
    "groups/pod/memory.stat": "anon 2000\ninactive_file 600\nactive_file 400\n",
}
V1_IN_DOCKER = {  # which names the host's path, and mounts that folder as the top
    "proc/self/cgroup": "4:memory:/docker/1f\n3:cpuset:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/\n",
    "groups/cpu/cpu.cfs_quota_us": "100000\n",
    "groups/cpu/cpu.cfs_period_us": "100000\n",
    "groups/memory/memory.limit_in_bytes": "5000\n",
    "groups/memory/memory.usage_in_bytes": "3000\n",
    "groups/memory/memory.stat": "active_file 1\ninactive_file 2\ntotal_active_file 400\ntotal_inactive_file 600\n",
}
V1_UNLIMITED = {
    "proc/self/cgroup": "1:cpu:/\n",
    "groups/cpu/cpu.cfs_quota_us": "-1\n",
    "groups/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "cores", "room_bytes"),
    [(V2, 2, 3000), (V1_IN_DOCKER, 1, 3000), (V1_UNLIMITED, None, None), ({}, None, None)],
)
def test_the_nearest_limit_wins_and_file_cache_counts_as_room(tmp_path, files, cores, room_bytes):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    places = tmp_path / "proc", tmp_path / "groups"
    assert (cpu_quota_cores(*places), memory_room_bytes(*places)) == (cores, room_bytes)
