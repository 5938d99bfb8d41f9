"""What the general rules for shrinking a config miss. `...` leaves a field to the config."""

SPECIAL = {}

_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 16,
}

VARIANTS = {
    "falcon+alibi": {"alibi": True},
    "llama+dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "phi3+longrope": {"rope_parameters": _LONGROPE},
    "phimoe+longrope": {"rope_parameters": _LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3}},
}
"""Options that change how a family has to be run."""
