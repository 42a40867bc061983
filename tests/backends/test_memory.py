from tensorfold.backends.cpu.memory import available_bytes


def test_the_nearest_limit_wins_and_file_cache_counts_as_free(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/pod/app\n",
        "groups/pod/app/memory.max": "max\n",
        "groups/pod/memory.max": "5000\n",
    }
    for group in ("pod", "pod/app"):
        files[f"groups/{group}/memory.current"] = "3000\n"
        files[f"groups/{group}/memory.stat"] = "anon 2000\ninactive_file 600\nactive_file 400\n"
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    assert available_bytes(tmp_path / "proc", tmp_path / "groups") == 3000
    assert available_bytes(tmp_path / "proc", tmp_path / "no groups") == 8000 * 1024
