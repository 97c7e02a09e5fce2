"""Compile each .cu file to PTX. It needs no GPU or toolkit, only `pip install nvidia-cuda-nvrtc-cu11`.

An old compiler and target keep the result loadable by old drivers and cards.
"""

import ctypes
import importlib.metadata
import sys
import zlib
from pathlib import Path

HERE = Path(__file__).parent


def load_nvrtc() -> ctypes.CDLL:
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu11") or []
    builtins, compiler = (
        next(str(file.locate()) for file in files if file.name.startswith(prefix))
        for prefix in ("libnvrtc-builtins.so", "libnvrtc.so")
    )
    ctypes.CDLL(builtins)
    return ctypes.CDLL(compiler)


def build(nvrtc: ctypes.CDLL, path: Path) -> None:
    program, source = ctypes.c_void_p(), path.read_bytes()

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, path.name.encode(), 0, None, None)
    options = (ctypes.c_char_p * 2)(b"--gpu-architecture=compute_60", b"--std=c++14")
    if nvrtc.nvrtcCompileProgram(program, len(options), options):
        sys.exit(output("ProgramLog").decode())
    heading = f"// Built by build_ptx.py from {path.name} with CRC-32 {zlib.crc32(source):08x}\n"
    path.with_suffix(".ptx").write_bytes(heading.encode() + output("PTX"))


if __name__ == "__main__":
    for file in HERE.glob("*.cu"):
        build(load_nvrtc(), file)
