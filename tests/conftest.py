import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

HOST_VARIABLES = ("PJRT_", "XRT_", "TPU_", "XLA_", "LIBTPU_", "CLOUD_TPU_", "GCE_", "MEGASCALE_")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Tests see none of the caller's runtime settings, and leave its cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(HOST_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def jobs(tmp_path_factory, isolated_environment):
    from tests.jobs import Jobs

    shared = Jobs(tmp_path_factory)
    with shared.resources:
        yield shared


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory, isolated_environment):
    from tests.stand_in.host import StandIn

    shared = StandIn(tmp_path_factory)
    with shared.resources:
        yield shared
