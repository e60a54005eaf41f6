from tests.conftest import absent


def import_torch():
    try:
        import torch
    except ImportError:
        absent("PyTorch is not installed")
    return torch
