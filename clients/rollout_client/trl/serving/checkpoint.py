"""What a trainer's own server loads when no name describes the model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model

from rollout_client.trl.internals.tensors import plain_tensors


@contextmanager
def saved_for_server(model: Any, processing_class: Any, output: Path) -> Iterator[str]:
    """The folder lasts as long as the run, because a restarted server needs it again."""
    tensors = plain_tensors(model)
    if any(hasattr(t, "full_tensor") or hasattr(t, "ds_id") for t in tensors.values()):
        raise ValueError(
            "The model is sharded, so the trainer cannot save it for a server of its own. "
            "Pass the model by name, or start a server and set rollout_server."
        )
    folder = output / "_server_checkpoint"  # The underscore keeps it out of `push_to_hub`.
    shutil.rmtree(folder, ignore_errors=True)
    try:
        bare = model.get_base_model() if is_peft_model(model) else model
        bare.save_pretrained(folder, state_dict=tensors)
        processing_class.save_pretrained(folder)
        yield str(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
