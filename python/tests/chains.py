"""Random chains of torch's view methods, and random ways to cut a tensor into boxes."""

import itertools

import torch

from shardwell import Shard, capture
from tensors import random_bits, same_bits, scrambled


def random_call(rng, view, reshaping):
    """One or two entries of an op chain that are valid for `view`."""
    rank = view.ndim
    if not rank:
        return [rng.choice([("__getitem__", (...,), ()), ("contiguous", (), ()), ("t", (), ())])]
    dim = rng.randrange(-rank, rank)
    extent = view.shape[dim]
    start = rng.randrange(max(extent, 1))

    def bound():
        return rng.choice([None, None, None, rng.randint(-7, 7)])

    def picked(name, *args):
        outputs = len(getattr(view, name)(*args))
        return [(name, args, ()), ("__getitem__", (rng.randrange(-outputs, outputs),), ())]

    index = [
        rng.randrange(-n, n) if n and rng.random() < 0.2 else slice(bound(), bound()) for n in view.shape
    ]
    first = rng.randint(0, rank)
    index[first : rng.randint(first, rank)] = [...]
    length = rng.randint(min(1, extent), extent - start)
    choices = [
        [("narrow", (dim, start - rng.choice([0, extent])), (("length", length),))],
        [("__getitem__", (tuple(index),), ())],
        [("transpose", (dim, rng.randrange(rank)), ())],
        [("permute", rng.choice([tuple, lambda dims: (dims,)])(rng.sample(range(rank), rank)), ())],
        [("unsqueeze", (dim,), ()), ("squeeze", (dim,), ())],
        picked("split", rng.randint(1, 4), dim),
        picked("split", [start, extent - start], dim),
        picked("chunk", rng.randint(1, 4), dim),
    ]
    if extent:
        choices += [[("select", (dim, start), ())], picked("unbind", dim)]
    if reshaping and view.numel():
        part = rng.choice([n for n in range(1, view.numel() + 1) if view.numel() % n == 0])
        choices += [[("reshape", (part, -1), ())], [("flatten", (dim,), ())], [("contiguous", (), ())]]
        choices += [[("squeeze", (), ())], [("reshape", (-1,), ()), ("reshape", (tuple(view.shape),), ())]]
    return rng.choice(choices)


def follow(tensor, chain):
    for name, args, kwargs in chain:
        tensor = getattr(tensor, name)(*args, **dict(kwargs))
    return tensor


def random_chain(rng, shape, reshaping=False):
    chain, whole = (), torch.empty(shape)
    for _ in range(rng.randint(0, 4)):
        chain += tuple(random_call(rng, follow(whole, chain), reshaping))
    return chain


def random_boxes(rng, shape):
    """Tuples of slices that tile a tensor, in no grid."""
    boxes = [tuple(slice(0, extent) for extent in shape)]
    for _ in range(rng.randint(0, 5) if shape else 0):
        box, dim = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        cuts = [box[dim].start, rng.randint(box[dim].start, box[dim].stop), box[dim].stop]
        boxes += [(*box[:dim], slice(*half), *box[dim + 1 :]) for half in itertools.pairwise(cuts)]
    return boxes


def shards_of(tensor, boxes):
    return [Shard(tensor[box], full_shape=tensor.shape, offset=[part.start for part in box]) for box in boxes]


def check_random_loader(store, rng, step, device, largest=7):
    """Publishes random tensors in random boxes, and pulls random views of them into views of parameters."""
    state, sources, chains, module = {}, {}, {}, torch.nn.Module()
    for name in "abcdef":
        shape = [rng.randint(1, largest) for _ in range(rng.randint(0, 4 if largest < 10 else 2))]
        dtype, wanted = (rng.choice([torch.float32, torch.bfloat16, torch.float16]) for _ in range(2))
        sources[name] = random_bits(shape, dtype, device).nan_to_num()
        state[name] = shards_of(sources[name], random_boxes(rng, shape))
        chains[name] = random_chain(rng, shape)
        fused = [2, *follow(sources[name], chains[name]).shape]
        module.register_buffer(name, scrambled(rng, fused, wanted, device))
    expected = {name: buffer.clone() for name, buffer in module.named_buffers()}

    def load_into(targets):
        return lambda weights: [targets[name][1].copy_(follow(w, chains[name])) for name, w in weights]

    load_into(expected)(sources.items())
    store.publish("random", step, state, keep=1)
    with store.version("random") as version:
        plan = capture(module, version.tensors, load=load_into(dict(module.named_buffers())))
        before = store.traffic()
        version.pull(plan)
        after = store.traffic()
    for name, buffer in module.named_buffers():
        assert same_bits(buffer, expected[name]), (step, chains[name])
    needed = sum(follow(sources[name], chains[name]).nbytes for name in sources)
    assert after.shm_read + after.tcp_read - before.shm_read - before.tcp_read == needed
