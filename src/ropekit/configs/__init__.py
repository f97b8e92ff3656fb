"""A model's description, read into `Rope`'s arguments layer by layer."""
