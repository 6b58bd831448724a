import os
from typing import Any

from c2dropout.core.building.references import Blobs
from c2dropout.model_helper import ModelHelper

__all__ = ["db_input"]


def db_input(model: ModelHelper, blobs_out: Blobs, batch_size: int, db: str | os.PathLike[str], db_type: str) -> Any:
    """Reads `batch_size` records of the database `db` at each run, into one of `blobs_out` for each tensor."""
    # A subclass's own method may be what called this.
    return ModelHelper.TensorProtosDBInput(model, [], blobs_out, batch_size, db, db_type)
