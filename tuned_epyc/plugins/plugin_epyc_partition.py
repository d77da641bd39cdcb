from tuned_epyc.plugins import base


class EpycPartitionPlugin(base.EpycPlugin):
    """
    Divides the CPUs into housekeeping and named pools, by L3 domain and without a reboot.

    `isolation=steer` moves the kernel's movable work to `housekeeping`, and makes each pool
    a systemd slice, `epyc-NAME.slice`. `evict` also moves unpinned processes to housekeeping, and
    `confine` keeps every process outside a pool there. `pool.NAME` is a selector, or
    `AMOUNT [spread] [in SELECTOR]`. What no pool claims is the pool `isolated`. `units.NAME` names
    a pool's services. `memory.NAME`, `threads.NAME`, `balance.NAME` and `quiet.NAME` tune it.

    .One L3 beside a NIC, and 24 cores on the second socket
    ====
    ----
    [epyc_partition]
    housekeeping=auto-l3
    isolation=confine
    pool.feed=1 l3 in os=eth0
    pool.db=24 cores in package:1
    ----
    ====
    """
