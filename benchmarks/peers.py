"""The CPU contenders. Each gives a function of `(q, k)` and its pairing, or None where it cannot serve the setting."""

import onnx
import onnxruntime
import torch
from rotary_embedding_torch import RotaryEmbedding

from ropekit import Rope

from .harness import BASE, HEADS, Copy, changing_offsets, compiled, eager, in_place


def ropekit(setting, pairing="half"):
    rope, offset, inplace = (
        Rope(setting.head_dim, BASE, pairing=pairing),
        changing_offsets(),
        setting.mode == "in place",
    )
    return lambda q, k: rope(q, k, layout="bhsd", offset=offset(), inplace=inplace), pairing


def clone(setting):
    return Copy.apply if setting.mode == "with backward" else lambda q, k: (q.clone(), k.clone()), None


def eager_formula(setting, wrap=lambda fn: fn):
    fn, (cos, sin) = wrap(_for_mode(eager, setting)), setting.tables()
    return lambda q, k: fn(q, k, cos, sin), "half"


def compiled_formula(setting):
    return eager_formula(setting, compiled)


def complex_product(setting):
    angles = setting.angles()
    turn = torch.polar(torch.ones_like(angles), angles).to(torch.complex64)

    def pairs(x):
        return torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))

    def product(q, k):
        return [torch.view_as_real(pairs(x) * turn).flatten(-2).type_as(x) for x in (q, k)]

    def product_in_place(q, k):
        pairs(q).mul_(turn)
        pairs(k).mul_(turn)
        return q, k

    native = setting.mode == "in place" and setting.dtype == torch.float32
    return product_in_place if native else _for_mode(product, setting), "adjacent"


def onnx_runtime(setting):
    if setting.dtype != torch.float32 or setting.mode != "forward":
        return None
    by_token, (batch, length) = setting.order == "token", setting.tokens
    nodes = [
        onnx.helper.make_node("RotaryEmbedding", [name, "cos", "sin", "ids"], [name + "_out"], num_heads=heads)
        for name, heads in zip("qk", HEADS, strict=True)
    ]
    angles = setting.angles()
    constants = {"cos": angles.cos().float(), "sin": angles.sin().float(), "ids": torch.arange(length).repeat(batch, 1)}
    values = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("q", "k", "q_out", "k_out")
    ]
    initializers = [onnx.numpy_helper.from_array(t.numpy(), name) for name, t in constants.items()]
    graph = onnx.helper.make_graph(nodes, "rope", values[:2], values[2:], initializers)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next contender
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    views = {}

    def run(q, k):
        if views:  # converting is no part of its time
            return session.run(None, views)
        views.update(
            {
                name: (x.transpose(1, 2).flatten(2) if by_token else x).numpy()
                for name, x in zip("qk", (q, k), strict=True)
            }
        )
        out = [torch.from_numpy(y) for y in session.run(None, views)]
        return [y.unflatten(2, (-1, setting.head_dim)).transpose(1, 2) for y in out] if by_token else out

    return run, "half"


def rotary_embedding_torch(setting):
    rotary = RotaryEmbedding(setting.head_dim, theta=BASE)
    rotary.rotate_queries_or_keys(torch.ones(setting.tokens[1], setting.head_dim))  # fills its cache from float32
    return _for_mode(lambda q, k: [rotary.rotate_queries_or_keys(x) for x in (q, k)], setting), "adjacent"


def _for_mode(fn, setting):
    return in_place(fn) if setting.mode == "in place" else fn


CONTENDERS = {
    "eager": eager_formula,
    "compiled": compiled_formula,
    "complex": complex_product,
    "ONNX Runtime": onnx_runtime,
    "rotary-embedding-torch": rotary_embedding_torch,
    "clone": clone,
    "ropekit": ropekit,
}
