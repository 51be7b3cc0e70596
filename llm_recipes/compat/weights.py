"""How earlier releases identified a model."""

import os

import xxhash

from common.hub import LARGE_FILE_BYTES, model_files


def sampled_fingerprint(model: str) -> str:
    """Returns the digest of a model that reads only samples of its large files. Two models can share it, so it
    recognises a stored run's model, and never names a cache. Without large files, it is `model_fingerprint`."""
    hasher = xxhash.xxh3_64()
    for path in model_files(model):
        size = path.stat().st_size
        stride, length = (2**20, 2**20) if size < LARGE_FILE_BYTES else (size // 256, 4096)
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, stride):
                hasher.update(os.pread(file.fileno(), length, offset))
    return hasher.hexdigest()
