import pytest

from tests.training.export.exporting import TINY_DLRM
from tests.training.export.training import train_here


@pytest.fixture(scope="package")
def dlrm_run(tmp_path_factory):
    """With checkpoints at steps 2 and 4."""
    output = tmp_path_factory.mktemp("dlrm")
    train_here(output, *TINY_DLRM, "train.steps=4", "train.checkpoint_every=2")
    return output
