"""One blob, to and from bytes. The operators' package is imported late, since that registers every operator."""

from c2dropout.core.building.references import BlobLike, blob_name
from c2dropout.core.devices import torch_device
from c2dropout.core.runtime.blobs import Output
from c2dropout.workspace.values import created_blob, existing_blob


def SerializeBlob(name: BlobLike) -> bytes:
    """The bytes of one BlobProto that holds the blob, as Save would store it."""
    from c2dropout.operators.io.saved_blobs import to_records

    blob = existing_blob(name)
    if blob.value is None:
        raise RuntimeError(f'blob "{blob.name}" holds nothing yet')
    return next(to_records(blob.name, blob.checked_value(), None))[1]


def DeserializeBlob(name: BlobLike, serialized: bytes) -> None:
    """Gives a blob the value from SerializeBlob. A tensor goes to the device that it came from."""
    from c2dropout.operators.io.saved_blobs import SavedBlob

    saved = SavedBlob()
    try:
        saved.add(serialized)
        value = saved.value(None)
    except ValueError as error:
        raise ValueError(f'blob "{blob_name(name)}" cannot be deserialized: {error}') from error
    Output(created_blob(name), torch_device(None)).set(value)
