"""The metadata is here, not in pyproject.toml, which EL9's setuptools cannot read."""

import re
from pathlib import Path

from setuptools import find_packages, setup

version = re.search(r'__version__ = "(.+)"', Path("tuned_epyc/__init__.py").read_text())[1]

# No install_requires: the "tuned" on PyPI is another project.
setup(
    name="tuned-epyc",
    version=version,
    description="TuneD plugins and profiles that tune an AMD EPYC server by its real shape",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="GPL-2.0-or-later",
    python_requires=">=3.9",
    packages=[*find_packages(include=["tuned_epyc*"]), "tuned_epyc.profiles"],
    package_dir={"tuned_epyc.profiles": "profiles"},
    package_data={"tuned_epyc.profiles": ["*/*.conf"]},
    include_package_data=False,
    entry_points={"console_scripts": ["tuned-epyc = tuned_epyc.cli.main:main"]},
)
