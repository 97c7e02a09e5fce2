import random


def mutations(valid, count):
    rng = random.Random(0)
    for _ in range(count):
        damaged = bytearray(valid)
        for at in (rng.randrange(len(damaged)) for _ in range(rng.randint(1, 3))):
            damaged[at : at + rng.choice([1, 1, 1, 0, 2])] = [
                rng.choice([0, 1, 255, *b'"[{-.e', rng.randrange(256)])
            ]
        yield bytes(damaged)
