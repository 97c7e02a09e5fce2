"""Delays the packets between network namespaces, on kernels that lack netem.

Its arguments are the seconds for one way, and `NAMESPACE=ADDRESS` for each host. It replaces their `eth0`.
"""

import collections
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import time

from .hosts import enter

TUNSETIFF, TUNSETOFFLOAD, PR_SET_TIMERSLACK = 0x400454CA, 0x400454D0, 29
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
# With these a packet has up to 64 KiB, as on a veth pair.
CHECKSUMS_AND_SEGMENTATION = 0x1 | 0x2
# In the IPv4 header, which follows a virtio header of 10 bytes.
DESTINATION = slice(26, 30)


def attach(namespace: str, address: str) -> int:
    enter(namespace)
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"far0", IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTATION)
    setup = f"link delete eth0\naddress add {address}/24 dev far0\nlink set far0 up txqueuelen 10000\n"
    subprocess.run(["ip", "-batch", "-"], input=setup, text=True, check=True)
    return device


def main() -> None:
    delay, places = float(sys.argv[1]), (place.split("=") for place in sys.argv[2:])
    devices = {socket.inet_aton(address): attach(namespace, address) for namespace, address in places}
    ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1, 0, 0, 0)
    os.nice(-10)
    print("ready", flush=True)
    flying: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        wait = max(0, flying[0][0] - time.monotonic()) if flying else None
        for device in select.select(devices.values(), [], [], wait)[0]:
            flying.append((time.monotonic() + delay, os.read(device, 66_000)))
        while flying and flying[0][0] <= time.monotonic():
            packet = flying.popleft()[1]
            if device := devices.get(packet[DESTINATION]):
                os.write(device, packet)


if __name__ == "__main__":
    main()
