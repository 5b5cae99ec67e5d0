"""Tests see no data folder of the developer's, write nothing into the checkout, and share cores."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("SAGM_ROBUST_DATA", None)

import pytest
import torch

gc.set_threshold(200_000)  # as the command does


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects need no more scanning


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def mkldnn():
    """The CPU's precision settings, which are put back afterwards."""
    backend = torch.backends.mkldnn
    before = backend.conv.fp32_precision, backend.matmul.fp32_precision
    yield backend
    backend.conv.fp32_precision, backend.matmul.fp32_precision = before


@pytest.fixture(scope="module")
def brief_validation():
    """`train` attacks a few images after its last epoch. The usual audits outlast a short run."""
    from sagm_robust.training import fit

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "_validation_period", lambda epochs, _: epochs)
        patch.setattr(fit, "_JUDGED", 16)
        yield
