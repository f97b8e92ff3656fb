from tests.hf.conftest import one_thread  # noqa: F401
