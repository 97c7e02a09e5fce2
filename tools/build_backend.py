"""maturin, with the crates' notices, and RDMA where it can be built. As a script it prints cargo's flags."""

import glob
import os
import subprocess
import sys
from typing import Any

import licences

NO_RDMA = (
    "Shardwell is built without RDMA. For it, install pkg-config, libibverbs-dev, librdmacm-dev and "
    "libclang-dev, and build again."
)
_CLANG_FOLDERS = ("/usr/lib*", "/usr/lib*/*", "/usr/lib*/llvm*/lib*", "/usr/local/lib*")


def feature_flags() -> list[str]:
    try:
        headers = subprocess.run(["pkg-config", "--exists", "libibverbs", "librdmacm"]).returncode == 0
    except OSError:
        headers = False
    clang = "LIBCLANG_PATH" in os.environ or any(
        glob.glob(f"{folder}/{name}")
        for folder in _CLANG_FOLDERS
        for name in ("libclang.so*", "libclang-[0-9]*.so*")
    )
    if headers and clang:
        return ["--features", "rdma"]
    print(NO_RDMA, file=sys.stderr)
    return []


def __getattr__(name: str) -> Any:
    import maturin

    def build(*arguments: Any, **options: Any) -> Any:
        licences.write_notices()
        given = os.environ.get("MATURIN_PEP517_ARGS", "")
        os.environ["MATURIN_PEP517_ARGS"] = " ".join([given, *feature_flags()])
        return hook(*arguments, **options)

    hook = getattr(maturin, name)
    return build if name in ("build_wheel", "build_editable") else hook


if __name__ == "__main__":
    print(*feature_flags())
