from tuned_epyc.plugins import checks, functions


class epyc_variables(functions.EpycFunction):  # noqa: N801
    """
    Serves the epyc-base profile. `order` and `read` prepare the variables file, `check` refuses a
    profile with a wrong variable, and `NAME:VALUE` gives that value unquoted, in lower case.
    """

    def run(self, text: str) -> str:
        return checks.run(text)
