"""The `shardwell` program."""

import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _native

SHIM = Path(__file__).with_name("_shim")


def main() -> NoReturn:
    # Python's own handler would only run once the program had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["shardwell", *sys.argv[1:]], SHIM))


if __name__ == "__main__":
    main()
