"""An engine's decoding step, beside vLLM's C++ operator where vLLM is installed.

It is part of `make bench`. With vLLM's own Python: `PYTHONPATH=src python -m benchmarks.decode`.
"""

import os
from importlib.util import find_spec

import torch

from ropekit import Rope

from .harness import BASE, HEADS, Setting, Table, expected, race


def vllm_operator():
    if find_spec("vllm") is None:
        print("\nvLLM is not installed, so the next table lacks it.")
        return None
    # By default vLLM reports its use, and probes an outside address to find its own.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1")
    from vllm._custom_ops import rotary_embedding

    return rotary_embedding


def calls(tokens, operator):
    """Each is checked first. They work in place, on views of one qkv buffer, with a tensor of positions."""
    rope, angles = Rope(128, BASE), Setting("4,096", torch.bfloat16).angles()
    positions, table = torch.randint(len(angles), (tokens,)), torch.cat((angles.cos(), angles.sin()), -1).bfloat16()
    qkv = torch.randn(tokens, HEADS[0] + 2 * HEADS[1], 128).bfloat16()
    q, k, _ = qkv.split((*HEADS, HEADS[1]), 1)
    flat_q, flat_k = q.flatten(1), k.flatten(1)
    contenders = {"ropekit": lambda: rope(q, k, layout="shd", positions=positions, inplace=True)}
    if operator:
        contenders["vLLM"] = lambda: operator(positions, flat_q, flat_k, 128, table, True)
    for call in contenders.values():
        truth = expected((q, k), angles[positions, None], "half")
        call()
        torch.testing.assert_close((q.double(), k.double()), truth, rtol=0, atol=0.1)
    return contenders


@torch.inference_mode()
def decoding():
    operator = vllm_operator()
    table = Table("Decoding in place, bfloat16", ["vLLM", "ropekit"], [("ropekit", "vLLM")] if operator else [])
    for tokens in (1, 8, 32, 128):
        table.row(str(tokens), race(calls(tokens, operator), rounds=41))


if __name__ == "__main__":
    decoding()
