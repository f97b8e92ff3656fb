import pytest

from tests.hf.conftest import one_thread  # noqa: F401 (a fixture)

pytest.importorskip("diffusers", reason="diffusers is not installed")
