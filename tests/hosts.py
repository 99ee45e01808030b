"""The `/proc` and `/sys` files of several machines, composed here in the formats of Linux."""

GIB = 1 << 30
CGROUP2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
CGROUP1 = "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"


def linux(total, available, cma_free=0):
    sizes = {"MemTotal": total, "MemFree": 1, "MemAvailable": available, "CmaFree": cma_free}
    lines = [f"{name + ':':<16}{int(size * (1 << 20)):>8} kB\n" for name, size in sizes.items()]
    return {
        "proc/meminfo": "".join(lines) + "HugePages_Total:       0\n",
        "proc/self/cgroup": "0::/user.slice/app.scope\n",
        "proc/self/mountinfo": "23 1 259:2 / / rw - ext4 /dev/nvme0n1p2 rw\n" + CGROUP2,
        **cgroup("user.slice/app.scope", used=0.1),
        **cgroup("user.slice", used=3),
    }


def cgroup(name, used, cached=0, **limits):
    files = {"max": "max", "high": "max", "current": int(used * GIB)}
    files["stat"] = f"anon 4096\nactive_file 0\ninactive_file {int(cached * GIB)}"
    files |= {key: int(size * GIB) for key, size in limits.items()}
    return {f"sys/fs/cgroup/{name}/memory.{key}": value for key, value in files.items()}


def amd_gpu(device, vram, gtt, card=1, **more):
    sizes = {"vram_total": vram, "vram_used": 0.25, "gtt_total": gtt, "gtt_used": 0.5}
    files = {f"mem_info_{name}": int(size * GIB) for name, size in sizes.items()}
    files |= {"vendor": "0x1002", "device": device, **more}
    return {f"sys/class/drm/card{card}/device/{name}": value for name, value in files.items()}


def strix_halo(total, vram, gtt, cma_free=0):
    ttm = {"sys/module/ttm/parameters/pages_limit": int(gtt * GIB) // 4096}
    return linux(total, total - 4, cma_free) | amd_gpu("0x1586", vram, gtt) | ttm


HOSTS = {
    "stock GTT": strix_halo(125, vram=0.5, gtt=62.5),
    "raised GTT": strix_halo(125, vram=0.5, gtt=120),
    "carve-out": strix_halo(31, vram=96, gtt=15.5),
    "CMA": strix_halo(125, vram=0.5, gtt=120, cma_free=32),
    "container": linux(125, 121)
    | {"proc/self/cgroup": "0::/\n"}
    | cgroup(".", used=5, cached=4, max=32),
    "limited ancestor": linux(125, 121) | cgroup("user.slice", used=3, max=64, high=48),
    "v1 container": linux(125, 121)
    | {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
        "proc/self/mountinfo": CGROUP1,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
        "sys/fs/cgroup/memory/memory.stat": (
            f"hierarchical_memory_limit {16 * GIB}\ntotal_inactive_file {2 * GIB}"
        ),
    },
    "discrete GPU": linux(62, 58)
    | amd_gpu("0x164e", vram=0.5, gtt=31, card=0)
    | amd_gpu("0x744c", vram=24, gtt=31, mem_info_vram_vendor="samsung"),
}


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}".rstrip("\n") + "\n")
    return root
