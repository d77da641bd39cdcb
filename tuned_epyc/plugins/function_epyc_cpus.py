from tuned_epyc.plugins import functions


class epyc_cpus(functions.EpycFunction):  # noqa: N801
    """
    Gives the packed list of the CPUs that a selector names.

    .Everything but the first L3 of each socket
    ====
    ----
    isolated_cores=${f:epyc_cpus:all ~package:all.l3:0}
    ----
    ====
    """

    def run(self, text: str) -> str:
        return functions.cpus(text)
