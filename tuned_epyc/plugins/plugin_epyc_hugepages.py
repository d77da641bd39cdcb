from tuned_epyc.plugins import base


class EpycHugepagesPlugin(base.EpycPlugin):
    """
    Reserves hugepages on each NUMA node, and reads back what the kernel granted.

    `per_node` is pages (`16`), a size (`16G`) or a share of each node's memory (`80%`), on the
    nodes that `nodes` names. `node.N` overrides it. Over all sizes together, `keep_free` stays
    available on each node. Pages that were there before count, and are never taken away.

    .Most of each node in 1G pages, but only four on node 1
    ====
    ----
    [epyc_hugepages]
    size=1G
    per_node=80%
    node.1=4
    ----
    ====
    """
