"""Small configs for the tests of the reader."""

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def config(model_type="llama", **keys):
    """A model of 6 layers whose heads have 64 features."""
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 6}
    return {"model_type": model_type, **sizes, "max_position_embeddings": 16384, **keys}


def spellings(parameters, base):
    """One RoPE in the keys of each generation, and in a mix of them."""
    rest = {key: value for key, value in parameters.items() if key != "rope_type"}
    return [
        {"rope_parameters": {**parameters, "rope_theta": base}},
        {"rope_theta": base, "rope_scaling": parameters},
        {"rope_theta": base, "rope_scaling": {"type": parameters["rope_type"], **rest}},
        {"rope_theta": base, "rope_parameters": parameters},
        {"rope_parameters": {"rope_theta": base}, "rope_scaling": parameters},
        {"rope_parameters": {"rope_type": parameters["rope_type"], "rope_theta": base}, "rope_scaling": rest},
    ]
