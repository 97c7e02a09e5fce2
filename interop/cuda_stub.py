"""Lets a Mooncake that was built for CUDA be imported without a GPU."""

import ctypes
import ctypes.util
import importlib.metadata
import re
import subprocess
import tempfile

NO_DEVICE = 100


def load_for(distribution):
    """Loads CUDA's runtime, and if there is no driver, one whose every call says that there is no device."""
    ctypes.CDLL(str(_file("nvidia-cuda-runtime-cu12", "libcudart.so")))
    if ctypes.util.find_library("cuda"):
        return
    calls = set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", _file(distribution, "_store.").read_bytes()))
    # Once a driver is loaded, Shardwell asks it where memory is.
    calls.add(b"cuPointerGetAttributes")
    source = b"".join(b"int %s(void) { return %d; }\n" % (call, NO_DEVICE) for call in calls)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1"]
        subprocess.run(["cc", *flags, "-x", "c", "-"], input=source, check=True)
        ctypes.CDLL(f"{folder}/libcuda.so.1")


def _file(distribution, prefix):
    return next(
        file.locate() for file in importlib.metadata.files(distribution) if file.name.startswith(prefix)
    )
