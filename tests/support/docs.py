"""The examples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def recipe(heading, language="sh", number=0):
    section = (ROOT / "docs/recipes.md").read_text().split(f"\n## {heading}\n")[1]
    return blocks(section, language)[number]


def samples(language):
    """Gives what each command of the manual prints. Those marked text come from a guest."""
    texts = (block for page in PAGES for block in blocks(page.read_text(), language))
    return dict(
        pair for text in texts for pair in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text)
    )


def assert_like_sample(command, output):
    """It compares the tables. Figures, verdicts and indented details differ from run to run."""

    def shapes(text):
        lines = (line for line in text.splitlines() if re.match(r"\S.*(  |:)", line))
        lines = (line for line in lines if "confidence" not in line and "difference" not in line)
        return {" ".join(re.sub(r"[-+]?\d[\d.:,%KMG-]*|#+", "", line).split()) for line in lines}

    assert shapes(samples("text")[command]) <= shapes(output), output
