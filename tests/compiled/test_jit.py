import re

import numba
import numpy as np
import pytest

import jitalloc as ja
from tests.processes import python

REPLAY = "import jitalloc as ja; print(ja.simulate(ja.Trace(['alloc'], [1], [1])).peak_allocated)"


def counts_references(function):
    return bool(re.search(r"call .*@\"?NRT_(incref|decref|MemInfo)", function))


@pytest.mark.parametrize("name", ["paddle-buddy", "torch-caching"])
def test_the_compiled_loop_counts_no_references(name):
    loop = ja.policy(name).model.loop()
    fresh = numba.njit("int64(int64)", **loop._options)(loop._function)  # cached code has no IR
    assert not counts_references(fresh.inspect_llvm(fresh.signatures[0]))


def test_that_inspection_does_see_reference_counts():
    plain = numba.njit(lambda array: array[1:])
    plain(np.zeros(2))
    assert counts_references(plain.inspect_llvm(plain.signatures[0]))


def test_only_the_first_process_compiles_and_it_says_so(tmp_path):
    first, second = (python("-c", REPLAY, NUMBA_CACHE_DIR=tmp_path) for _ in range(2))
    assert first.stdout == second.stdout == "4096\n"
    assert first.stderr.count("compiling") == 1
    assert second.stderr == ""


def test_policies_compiled_side_by_side_are_all_in_the_cache(tmp_path):
    code = """
import jitalloc as ja
from jitalloc.policies.compiling import compile_side_by_side, compiling_meanwhile
policies = [ja.policy("binary-buddy"), ja.policy("tlsf")]
print([policy.model.loop().awaits_cache(1) for policy in policies])
with compiling_meanwhile(ja.policy("slab"), 2):
    assert list(compile_side_by_side(policies, 2)) == ["binary-buddy"]
policies.append(ja.policy("slab"))
print([policy.model.loop().awaits_cache(1) for policy in policies])
"""
    done = python("-c", code, NUMBA_CACHE_DIR=tmp_path)
    assert done.stdout == "[True, True]\n[False, False, False]\n"
    assert done.stderr.count("compiling") == 1
