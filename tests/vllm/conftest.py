"""These tests run in a Python that has vLLM: `make test-vllm PYTHON=...`."""

import os

# Before any import of vLLM, which would send usage statistics, and probe an outside address to learn its own.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
os.environ.pop("ROPEKIT_VLLM", None)


def pytest_report_header():
    import vllm
    from vllm.platforms import current_platform

    return f"vLLM {vllm.__version__} on {current_platform.device_type}"
