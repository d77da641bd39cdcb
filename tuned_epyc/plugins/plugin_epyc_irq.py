from tuned_epyc.plugins import base


class EpycIrqPlugin(base.EpycPlugin):
    """
    Routes each device's interrupts to CPUs of its own NUMA node, and follows hotplug.

    `match` takes globs of interface, disk, RDMA and driver names and of PCI addresses, with `!`
    to exclude. An IRQ goes to `cpus` within `node`, or to the nearest node that has some.
    `spread=core` gives each queue one CPU, and `queues` sets how many queues a NIC has.
    A device belongs to the first section that matches
    it, and catch-all sections come last. irqbalance is suspended while any section routes.

    .One NIC's queues on a pool
    ====
    ----
    [feed_irqs]
    type=epyc_irq
    match=eth0
    cpus=pool:feed
    ----
    ====
    """
