import copy
import pickle
import random

import pytest

import jitalloc as ja
from jitalloc.engine import contents
from jitalloc.policies import BUILT_IN_NAMES
from jitalloc.policies.registry import MODELS
from tests.manual import example_policy
from tests.processes import python

WAYS = {
    "copy": ja.Allocator.copy,
    "copy.copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda allocator: pickle.loads(pickle.dumps(allocator)),
}


def churn(allocator, live, seed, rounds=600):
    """The addresses that it got. It makes the tables grow."""
    rng, addresses = random.Random(seed), []
    for _ in range(rounds):
        if live and rng.random() < 0.3:
            allocator.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(allocator.allocate(int(2 ** rng.uniform(4, 22)), rng.randrange(3)))
            addresses.append(allocator.address(live[-1]))
    return addresses


@pytest.mark.parametrize("policy", [*BUILT_IN_NAMES, "torch-caching expandable_segments:True"])
@pytest.mark.parametrize("way", WAYS)
def test_a_copy_goes_on_as_the_original_would_and_shares_nothing(policy, way):
    original, live = ja.Allocator(policy, "64GiB"), []
    churn(original, live, 0)
    before, twin = original.stats(), WAYS[way](original)
    branch = churn(twin, list(live), 1)
    assert original.stats() == before
    assert churn(original, live, 1) == branch
    assert twin.stats() == original.stats()
    del original
    twin.check()


def test_a_handle_made_after_the_copy_belongs_to_one_branch():
    original = ja.Allocator()
    twin = original.copy()
    handle, _ = original.allocate(1), twin.allocate(2)
    with pytest.raises(ja.StateError, match="not from this allocator"):
        twin.free(handle)


def test_each_branch_records_the_common_past_and_its_own_events():
    original = ja.Allocator(record=True)
    handle = original.allocate(1)
    twin = WAYS["pickle"](original)
    original.allocate(2)
    twin.free(handle)
    assert (original.trace().size.tolist(), twin.trace().op.tolist()) == ([1, 2], [0, 1])


def test_a_pickle_includes_a_users_policy(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(MODELS, "worst-fit", None)
        exec(example_policy(), {"__name__": "__main__"})
        allocator = ja.Allocator("worst-fit")
        saved = pickle.dumps(allocator)
    assert churn(pickle.loads(saved), [], 0) == churn(allocator, [], 0)


def test_a_pickle_goes_on_in_another_process(tmp_path):
    allocator = ja.Allocator("bfc")
    handle = allocator.allocate(1000)
    (tmp_path / "heap").write_bytes(pickle.dumps(allocator))
    code = (
        "import pickle; heap = pickle.load(open('heap', 'rb')); "
        f"print(heap.address({handle}), heap.address(heap.allocate(5))); heap.check()"
    )
    expected = allocator.address(handle), allocator.address(allocator.allocate(5))
    assert tuple(map(int, python("-c", code, cwd=tmp_path).stdout.split())) == expected


def test_a_pickle_from_another_version_is_refused(monkeypatch):
    saved = pickle.dumps(ja.Allocator())
    monkeypatch.setattr(contents, "engine_digest", lambda: "later")
    with pytest.raises(ja.StateError, match="another version"):
        pickle.loads(saved)


class Labelled(ja.Allocator):
    def __init__(self, label):
        super().__init__()
        self.label = label


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_keeps_a_subclass_and_its_attributes(way):
    twin = WAYS[way](Labelled("tenant"))
    assert (type(twin), twin.label) == (Labelled, "tenant")
