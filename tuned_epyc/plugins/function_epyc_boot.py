from tuned_epyc.plugins import functions


class epyc_boot(functions.EpycFunction):  # noqa: N801
    """
    Gives the kernel arguments that the profile's epyc sections need, for `[bootloader]`.
    """

    def run(self, text: str) -> str:
        return functions.boot_arguments()
