"""Python environments that hold only what was asked for. Their packages are links, so nothing is fetched."""

import sysconfig
import venv
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def needed_by(requirements, extras=()):
    """The names of the distributions that pip would install for these requirements."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement.name
            yield from _dependencies(requirement.name, frozenset(requirement.extras))


@cache
def _dependencies(name, extras):
    return set(needed_by(metadata.requires(name), extras))


@cache
def _top_paths(name):
    distribution = metadata.distribution(name)
    tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    return [Path(distribution.locate_file(top)) for top in tops]


def new_environment(folder):
    """Make an empty virtual environment, and return its site-packages."""
    venv.create(folder, symlinks=True)
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def lend(site, requirements):
    """Link in the requirements and their dependencies and nothing else, so that any other import fails."""
    for name in set(needed_by(requirements)):
        for path in _top_paths(name):
            if not (site / path.name).exists():
                (site / path.name).symlink_to(path)
