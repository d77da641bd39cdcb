from tuned_epyc.plugins import base


class EpycPowerPlugin(base.EpycPlugin):
    """
    Sets how fast the CPUs of a selector run, and how deeply they may sleep.

    `wake` is the longest wake-up allowed, `poll` or `any`. `governor`, `epp` and `boost` are as
    the kernel names them. `min_freq` and `max_freq` are frequencies, or shares of the top one.
    A CPU belongs to the first section that names it. All other CPUs get what `[cpu]` asks for.

    .The CPUs that no pool claims may sleep, and run slowly
    ====
    ----
    [spare_power]
    type=epyc_power
    cpus=pool:isolated
    wake=any
    max_freq=60%
    ----
    ====
    """
