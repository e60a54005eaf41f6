from types import SimpleNamespace

import pytest

from jitalloc.errors import StateError
from jitalloc.recording.dry.run import dry_run
from tests.recording.dry.common import bytes_of, changes


@pytest.fixture
def saved(torch, tmp_path, monkeypatch):
    """Writes a file as a process would whose tensors are on that device, and gives its path."""

    def save(value, device, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.serialization, "location_tag", lambda storage: device)
            torch.save(value, tmp_path / "saved.pt", **options)
        return tmp_path / "saved.pt"

    return save


def test_a_checkpoint_is_not_replaced_by_tensors_with_no_values(torch, tmp_path):
    path = tmp_path / "model.pt"
    with dry_run() as run:
        torch.save({"weight": torch.arange(3)}, path)
        loaded = torch.load(path, map_location="cuda")
        assert loaded["weight"].is_cuda
        torch.save({"state": [loaded["weight"] * 2.0]}, path)
    assert torch.load(path)["weight"].tolist() == [0, 1, 2]
    assert any("torch.save was skipped" in note for note in run.trace.origin.notes)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("device", "map_location"),
    [("cuda:0", None), ("cpu", "cuda"), ("cuda:3", {"cuda:3": "cuda:0"})],
)
def test_loaded_tensors_that_share_a_storage_share_a_block(
    torch, saved, device, map_location, zipped
):
    numbers = torch.arange(10)
    state = [numbers, numbers.detach(), numbers[3::2], torch.ones(5)]
    path = saved(state, device, _use_new_zipfile_serialization=zipped)
    with dry_run() as run:
        loaded = torch.load(path, map_location)
        assert all(tensor.is_cuda for tensor in loaded)
        assert loaded[2].tolist() == [3, 5, 7, 9]
        del loaded[3], loaded
    assert (changes(run.trace), run.guesses) == ([80, 20, -20, -80], {})


def test_a_model_inside_any_object_is_loaded_to_the_gpu(torch, saved):
    path = saved(SimpleNamespace(model=torch.nn.Linear(3, 5)), "cuda:0")
    with dry_run(0) as run:
        model = torch.load(path, weights_only=False).model
        model(torch.ones(3, device="cuda")).sum().backward()
    assert bytes_of(run.trace, "parameter") == bytes_of(run.trace, "gradient") == (15 + 5) * 4


def test_a_file_from_a_second_gpu_is_refused_unless_it_is_mapped_elsewhere(torch, saved):
    path = saved(torch.ones(2), "cuda:1")
    with dry_run() as run:
        assert torch.load(path, "cpu").tolist() == [1, 1]
        with pytest.raises(StateError, match="one GPU, so there is no cuda:1"):
            torch.load(path)
    assert len(run.trace) == 0
