"""Compile copy.cu to copy.ptx. It needs no GPU or toolkit, only `pip install nvidia-cuda-nvrtc-cu11`.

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


def main() -> None:
    nvrtc, program, source = load_nvrtc(), ctypes.c_void_p(), (HERE / "copy.cu").read_bytes()

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"copy.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_60")):
        sys.exit(output("ProgramLog").decode())
    heading = f"// Built by build_ptx.py from copy.cu with CRC-32 {zlib.crc32(source):08x}\n"
    (HERE / "copy.ptx").write_bytes(heading.encode() + output("PTX"))


if __name__ == "__main__":
    main()
