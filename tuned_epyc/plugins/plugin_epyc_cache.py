from tuned_epyc.plugins import base


class EpycCachePlugin(base.EpycPlugin):
    """
    Limits the L3 cache and the memory bandwidth of the CPUs of a selector, through resctrl.

    `l3` is a share or a size of each of their L3s, and `exclusive=on` takes it from everyone
    else. `bandwidth` is in GB/s for all of them together. A CPU belongs to the first section
    that names it. The groups of libvirt and pqos are left alone.

    .The CPUs that no pool claims get at most 20 GB/s
    ====
    ----
    [spare_cache]
    type=epyc_cache
    cpus=pool:isolated
    bandwidth=20GB/s
    ----
    ====
    """
