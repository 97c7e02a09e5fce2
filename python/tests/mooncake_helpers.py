import ctypes

from shardwell.compat.mooncake import store as api


def join(masters, memory=0, hostname="127.0.0.1", kind=api.MooncakeDistributedStore):
    store = kind()
    assert store.setup(hostname, "P2PHANDSHAKE", memory, 1 << 20, "tcp", "", masters) == 0
    return store


def parallelism(*axes):
    return api.TensorParallelism([api.ParallelAxis(*axis) for axis in axes])


def target(mode, *axes):
    wanted = api.ReadTarget()
    wanted.mode, wanted.parallelism = mode, parallelism(*axes) if axes else None
    return wanted


def memory(content):
    """A buffer with these bytes, or this many zeros, and its address."""
    content = bytes(content)
    buffer = ctypes.create_string_buffer(content, len(content))
    return buffer, ctypes.addressof(buffer)
