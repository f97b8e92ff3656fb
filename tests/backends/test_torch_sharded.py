import sys

from tests.processes import python


def test_dtensors_give_the_unsharded_result_and_gradient_without_communication(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    out = python("-m", "tests.backends.ranks", tmp_path, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS=1)
    assert out.endswith("all ranks agree")
