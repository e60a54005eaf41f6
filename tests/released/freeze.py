"""Writes a release's examples and interface to a folder. CONTRIBUTING.md says how to run it."""

import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import jitalloc as ja
from jitalloc.policies.registry import MODELS
from tests.manual import blocks, commands
from tests.released import interface

CHECKOUT = Path(ja.__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
RETURNED = {"Explanation", "Plan", "Policy", "Result", "Tuning"}
RETURNED |= {"DeviceArray", "Holder", "PoolTensor", "SwapStats", "SystemAllocator"}
"""Classes that the manual never calls, so their constructors are not public."""


def write_examples(folder):
    folder.mkdir(exist_ok=True)
    for page in PAGES:
        parts = [f"```python\n{code}```\n" for code in blocks(page, "python")]
        parts += [f"```console\n$ jitalloc {' '.join(words)}\n```\n" for words, _ in commands(page)]
        if parts:
            (folder / page.name).write_text("\n".join(parts))


def listed_words():
    """The words that the manual sets as code, and its examples' attributes and comments."""
    text = "\n".join(page.read_text() for page in PAGES)
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.S))
    examples = "".join(code for page in PAGES for code in blocks(page, "python"))
    spans += re.findall(r"\.\w+|# .*", examples)
    return set(re.findall(r"\b[a-z]\w*", " ".join(spans)))


def heap_columns():
    """The columns that the manual offers to a user's policy."""
    tables = (CHECKOUT / "docs" / "architecture.md").read_text().partition("## The heap")[2]
    heads = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    used = re.findall(r"heap\.(\w+)", (CHECKOUT / "docs" / "own-policy.md").read_text())
    return {*re.findall(r"\w+", heads), *used}


def describe(name, item):
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    if callable(item) and not is_error and name not in RETURNED:
        return interface.parameters(item)
    return None


def write_interface(folder):
    words = listed_words()
    with (
        tempfile.TemporaryDirectory() as scratch,
        interface.objects(scratch, folder / "files" / "snapshot.parquet") as objects,
    ):
        owners = [(key, module, module.__all__) for key, module in interface.MODULES.items()]
        for key, item in objects.items():
            inherited = dir(tuple) if isinstance(item, tuple) else ()
            listed = heap_columns() if key == "heap" else words - set(inherited)
            owners.append((key, item, sorted(listed & set(dir(item)))))
        names = {
            f"{key}.{name}": describe(name, interface.member(owner, name))
            for key, owner, listed in owners
            for name in listed
        }
    heads = re.findall(r"^    (\S+)(?: \((\S+)\))?", interface.help_of(), re.M)
    commands = ["", *(name for head in heads for name in head if name)]
    tables = {
        "names": names,
        "settings": {name: dict(ja.policy(name).settings) for name in MODELS},
        "commands": {command: interface.flags(*command.split()) for command in commands},
    }
    for name, table in tables.items():
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (folder / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    write_examples(Path(sys.argv[1]) / "examples")
    write_interface(Path(sys.argv[1]))
