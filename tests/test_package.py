import ast
import inspect

import pytest

import jitalloc as ja
from tests.conftest import ROOT
from tests.processes import python

BASE = {"errors", "units"}
MAY_IMPORT = {
    "errors": set(),
    "units": {"errors"},
    "engine": BASE,
    "kit": BASE | {"engine"},
    "traces": BASE | {"engine"},
    "policies": BASE | {"engine"},
    "analysis": BASE | {"engine", "traces", "policies"},
    "memory": BASE | {"engine", "traces", "policies"},
    "pools": BASE | {"engine", "traces", "policies", "memory"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    package = ROOT / "jitalloc"
    paths = [*package.glob(f"{layer}/**/*.py"), *package.glob(f"{layer}.py")]
    assert paths
    for path in paths:
        used = {f"{name}.".split(".")[1] for name in imports(path) if name.startswith("jitalloc")}
        assert used <= MAY_IMPORT[layer] | {layer}, path


def test_importing_compiles_nothing_and_imports_nothing_heavy():
    code = "import sys, jitalloc; print(len(jitalloc.compiled.jit._DISPATCHERS), *sys.modules)"
    compiled, *modules = python("-c", code).stdout.split()
    heavy = {
        "cuda",
        "dask",
        "matplotlib",
        "memray",
        "ml_dtypes",
        "pandas",
        "pyarrow",
        "rich",
        "torch",
    }
    assert (compiled, heavy & set(modules)) == ("0", set())


def test_every_error_is_ours_and_a_built_in():
    errors = [getattr(ja, name) for name in ja.__all__]
    errors = [item for item in errors if inspect.isclass(item) and issubclass(item, Exception)]
    assert {ja.TraceError, ja.OutOfMemory} < set(errors)
    for error in set(errors) - {ja.JitallocError}:
        assert issubclass(error, ja.JitallocError)
        assert issubclass(error, ValueError | MemoryError | RuntimeError | OSError | ImportError)
