"""Counts the compose files and Dockerfiles of an inspect_evals wheel that load under the policy "machine".

Usage: python tests/integrations/count_inspect_evals.py [--notes] WHEEL

Nothing is pulled, built or run. A compose file loads if it is accepted along with the Dockerfiles that it builds.
"""

import collections
import re
import sys
import tempfile
import zipfile
from pathlib import Path

from inspect_ai.util import is_dockerfile

import jailer
from jailer._build.recipe import load as load_dockerfile
from jailer.integrations._compose.project import read_project

COMPOSE, DOCKERFILE = "compose files", "Dockerfiles"


def kind_of(path):
    if re.fullmatch(r".*compose.*\.ya?ml", path.name):
        return COMPOSE
    is_template = "template" in path.name  # an eval fills it in, and it is no Dockerfile until then
    return DOCKERFILE if is_dockerfile(path.name) and not is_template else None


def task_folder(path, top):
    """The nearest folder above a file in which a task is defined, or else the file's own."""
    for folder in (folder for folder in path.parents if top in folder.parents):
        if any(re.search(rb"^@task\b", module.read_bytes(), re.M) for module in folder.glob("*.py")):
            return folder
    return path.parent


def load(path, top):
    """Raises PolicyError, or returns the warnings."""
    if kind_of(path) == DOCKERFILE:
        load_dockerfile(path.parent, dockerfile=path)
        return []

    def metadata(name):
        return "example" if name.startswith("SAMPLE_METADATA_") else None

    folders = [str(path.parent), str(task_folder(path, top))]
    return read_project(str(path), folders, jailer.Policy.load("machine"), metadata).notes


def count(wheel):
    """Kind -> file -> its warnings, or the reason for which it is refused."""
    outcomes = {COMPOSE: {}, DOCKERFILE: {}}
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        top = Path(folder, "inspect_evals").resolve()
        for path in sorted(filter(kind_of, top.rglob("*"))):
            try:
                outcome = load(path, top)
            except jailer.PolicyError as error:
                outcome = str(error).replace(f"{top}/", "")
            outcomes[kind_of(path)][str(path.relative_to(top))] = outcome
    return outcomes


def figures(outcomes):
    """How many there are, how many load, how many of those have warnings, and how many are refused."""
    loaded = [notes for notes in outcomes.values() if isinstance(notes, list)]
    return len(outcomes), len(loaded), sum(map(bool, loaded)), len(outcomes) - len(loaded)


if __name__ == "__main__":
    for kind, outcomes in count(sys.argv[-1]).items():
        print("{} {kind}: {} load ({} with warnings), {} are refused".format(*figures(outcomes), kind=kind))
        notes = collections.Counter()
        for name, outcome in outcomes.items():
            if isinstance(outcome, str):
                print(f"  {name}: {outcome}")
            else:
                notes.update({re.sub(r"^service '.*?': |^.* (?=cannot reach)", "", note) for note in outcome})
        for note, files in notes.most_common() if "--notes" in sys.argv else ():
            print(f"  {files} files: {note}")
