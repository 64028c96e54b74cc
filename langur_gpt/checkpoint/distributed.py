"""Under FSDP each rank writes its shards, with PyTorch's distributed checkpoint.

They are stored in a directory beside the checkpoint file. That file is written last, with their checksums.
"""

import hashlib
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from langur_gpt.checkpoint.serialization import DamagedCheckpoint, create_write_error

# The classes that the metadata of a checkpoint of tensors refers to.
METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata refers to {module}.{name}")
        return super().find_class(module, name)


class SafeReader(dcp.FileSystemReader):
    """PyTorch's reader would unpickle anything in the metadata, and so run code from it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as stream:
            return MetadataUnpickler(stream).load()


def compute_checksums(directory: Path) -> dict[str, str]:
    checksums = {}
    for path in directory.glob("*"):
        with path.open("rb") as stream:
            checksums[path.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return checksums


def save_shards(directory: Path, tensors: dict[str, Tensor]) -> None:
    try:
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(directory))
    except dcp.CheckpointException as error:
        raise create_write_error(directory, next(iter(error.failures.values()))[0]) from error


def read_shapes(directory: Path) -> dict[str, Any]:
    entries = SafeReader(directory).read_metadata().state_dict_metadata
    return {name: entry.size for name, entry in entries.items()}


def load_shards(directory: Path, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place, with any sharding or none."""
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns when there is only one process
            dcp.load(tensors, storage_reader=SafeReader(directory))
    except (dcp.CheckpointException, pickle.UnpicklingError, OSError) as error:
        raise DamagedCheckpoint(directory, "its shards do not load") from error
