def ratio(what, top, bottom, unit, goal, *, at_least=False):
    value = top / bottom
    verdict = "met" if (value >= goal if at_least else value <= goal) else "MISSED"
    figures = f"{top:.4g} / {bottom:.4g} {unit} = {value:.2f}"
    print(
        f"{what:<52} {figures:<28} goal {'>=' if at_least else '<='} {goal}: {verdict}", flush=True
    )
