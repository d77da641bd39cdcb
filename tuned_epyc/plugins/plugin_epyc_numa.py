from tuned_epyc.plugins import base


class EpycNumaPlugin(base.EpycPlugin):
    """
    Sets automatic NUMA balancing, its scan rate, zone reclaim and page merging.

    `balancing` leaves the kernel's memory-tiering bit as it is. The `scan_*` options go to
    sysctl or to debugfs, whichever the kernel has. An option without a value changes nothing.

    .For work that is bound to its CPUs
    ====
    ----
    [epyc_numa]
    balancing=off
    zone_reclaim=off
    ----
    ====
    """
