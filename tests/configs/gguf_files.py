"""Small GGUF files, written by the gguf package."""

import gguf
import numpy as np

SIZES = {"block_count": 2, "context_length": 4096, "embedding_length": 64, "attention.head_count": 4}


def write(folder, architecture="llama", keys=None, tensors=None, *, more=None, **options):
    """A model with heads of 16, unless `keys` say otherwise; None drops a key. Returns the path of its first part.

    `more(writer)` adds anything else, and `options` go to the writer.
    """
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **options)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (SIZES | (keys or {})).items():
        if value is not None:
            add.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    if more:
        more(writer)
    for name, values in (tensors or {}).items():
        writer.add_tensor(f"{name}.weight", np.asarray(values, getattr(values, "dtype", np.float32)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(folder / "model.gguf")[0]
