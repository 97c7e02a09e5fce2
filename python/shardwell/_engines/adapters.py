"""Digests the files of a LoRA adapter."""

import hashlib
import os
from pathlib import Path

Stamps = list[tuple[str, int, int, int]]
"""Files' names, inodes, sizes and times."""


def file_stamps(folder: Path) -> Stamps:
    try:
        # A trainer's checkpoint has far larger files beside the adapter's own.
        files = [(file.name, file.stat()) for file in os.scandir(folder) if file.name.startswith("adapter_")]
    except OSError:
        return []
    return sorted((name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in files)


def digest_files(folder: Path, stamps: Stamps) -> bytes:
    files = []
    for name, *_ in stamps:
        with open(folder / name, "rb") as file:
            files.append((name, hashlib.file_digest(file, "sha256").digest()))
    if file_stamps(folder) != stamps:
        raise OSError(f"{folder} changed while it was read")
    return hashlib.sha256(repr(files).encode()).digest()
