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
