import array
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwell
from shardwell import InvalidArgumentError, NoSpaceError, NotFoundError

MiB = 1 << 20


@pytest.mark.parametrize("size", [0, 1, 63, 4096, 100_001, 3 * MiB + 5, 40 * MiB + 1])
def test_any_size_comes_back_whole_and_in_ranges(store, size):
    value = random.Random(size).randbytes(size)
    assert store.put("key", value)
    assert store.get("key") == value
    start, stop = size // 3, size - size // 5
    out = bytearray(b"\xaa" * (stop - start + 2))
    assert store.get_into("key", out, start, stop) == stop - start
    assert out == value[start:stop] + b"\xaa\xaa"
    assert store.stat("key").size == size


def test_random_calls_agree_with_a_dict(store):
    rng, model = random.Random(1), {}
    for _ in range(300):
        keys = [f"{rng.choice('ab')}/{rng.randrange(12)}" for _ in range(rng.randint(0, 4))]
        values = [rng.randbytes(rng.choice([0, 10, 10, 5000])) for _ in keys]
        match rng.randrange(6):
            case 0:
                expected = [
                    key not in model and model.setdefault(key, v) is v
                    for key, v in zip(keys, values, strict=True)
                ]
                assert store.batch_put(keys, values) == expected
            case 1:
                assert store.batch_upsert(keys, values) == [True] * len(keys)
                model.update(zip(keys, values, strict=True))
            case 2:
                assert store.batch_remove(keys) == [model.pop(key, None) is not None for key in keys]
            case 3:
                assert store.batch_exists(keys) == [key in model for key in keys]
            case 4:
                assert store.batch_get(keys) == [model.get(key) for key in keys]
            case 5:
                assert store.list("a/") == sorted(key for key in model if key.startswith("a/"))


def test_batches_and_listings_larger_than_one_request(store):
    keys = [f"many/{i:05}" for i in range(10_000)]
    assert all(store.batch_put(keys, [key.encode() for key in keys]))
    assert store.put("other", b"stays")
    assert store.list("many/") == keys
    assert store.batch_get(keys, ranges=[(5, None)] * len(keys)) == [key[5:].encode() for key in keys]
    assert store.remove_prefix("many/") == len(keys)
    assert store.list() == ["other"]


def test_keys_are_any_text_or_bytes(store):
    keys = ["é\0\n<b>", "x" * 70_000, b"\xff\xfe"]
    assert store.batch_put(keys, [b"1", b"2", b"3"]) == [True] * 3
    assert store.batch_get(store.list()) == [b"2", b"1", b"3"]


def test_a_value_is_stored_as_its_true_bytes(store):
    matrix = np.arange(12, dtype=">i4").reshape(3, 4)
    values = [
        array.array("i", [1, 2]),
        memoryview(b"abcdef")[::2],
        matrix.T,
        matrix[::-1],
        np.float32(2),
        np.array(["ab"]),
    ]
    store.batch_put(list("abcdef"), values)
    assert store.batch_get(list("abcdef")) == [value.tobytes() for value in values]


def test_bad_calls_name_their_fault_and_spare_the_rest_of_a_batch(store):
    store.put("key", b"12345")
    with pytest.raises(NotFoundError, match='key "absent" does not exist'):
        store.get("absent")
    for call, message in [
        (lambda: store.put("", b"x"), "cannot be empty"),
        (lambda: store.exists("k" * MiB), "the limit is 524288"),
        (lambda: store.get("key", 2, 9), "not within the 5"),
        (lambda: store.get("key", -1), "start cannot be -1"),
        (lambda: store.get_into("key", bytearray(4)), "the target holds 4"),
        (lambda: store.get_into("key", b"12345"), "read-only"),
        (lambda: store.get_into("key", np.zeros(20, "u1")[::2]), "contiguous"),
        (lambda: store.put("new", b"x", replicas=0), "replicas must be from 1 to 16"),
        (lambda: store.put("new", b"x", pin="firm"), "firm"),
        (lambda: store.batch_put(["a", "b"], [b"x"]), "2 keys were given with 1 values"),
        (lambda: store.batch_exists(["k"] * (MiB + 1)), "the limit is 1048576"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    for call in (lambda: store.put("new", "text"), lambda: store.get(7), lambda: store.batch_get("key")):
        with pytest.raises(TypeError):
            call()
    refused, stored = store.batch_put(["", "good"], [b"x", b"y"], return_exceptions=True)
    assert (type(refused), stored, store.list()) == (InvalidArgumentError, True, ["good", "key"])


def test_readers_racing_a_writer_see_only_whole_values(store):
    store.put("hot", bytes(MiB))

    def work(worker):
        for turn in range(40):
            if worker < 2:
                store.upsert("hot", bytes([turn]) * MiB)
            else:
                value = store.get("hot")
                assert value == value[:1] * MiB

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_closed_store_says_so():
    with shardwell.open("1MiB") as store:
        store.put("key", b"x")
    store.close()
    with pytest.raises(shardwell.ClosedError):
        store.get("key")


@pytest.mark.parametrize(
    ("memory", "message"), [("lots", "not a size"), (0, "needs some memory"), ("60 TiB", "available")]
)
def test_impossible_memory_is_refused(memory, message):
    with pytest.raises(shardwell.ShardwellError, match=message):
        shardwell.open(memory)


def test_a_full_store_evicts_the_least_recently_used_and_spares_pins_and_leases():
    with shardwell.open("10MiB") as store:
        store.put("hard", bytes(MiB), pin="hard")
        store.put("soft", bytes(MiB), pin="soft")
        store.batch_put(["leased", "read"], [bytes(MiB)] * 2)
        assert store.exists("leased")
        for i in range(40):
            assert store.put(f"filler/{i:02}", bytes(MiB))
            store.get("read", 0, 1)
        fillers = store.list("filler/")
        assert fillers == [f"filler/{i}" for i in range(40 - len(fillers), 40)]
        assert len(fillers) in (5, 6)
        assert set(store.list()) - set(fillers) == {"hard", "soft", "leased", "read"}


def test_a_batch_larger_than_the_store_still_succeeds():
    with shardwell.open("8MiB") as store:
        assert all(store.batch_put([str(i) for i in range(30)], [bytes(MiB)] * 30))


def test_pinned_data_refuses_a_put_without_losing_anything():
    with shardwell.open("4MiB") as store:
        store.batch_put(list("abc"), [bytes(MiB)] * 3, pin="hard")
        store.put("small", b"not worth evicting")
        with pytest.raises(NoSpaceError, match="pinned or leased"):
            store.put("large", bytes(2 * MiB))
        with pytest.raises(NoSpaceError, match=r"4\.0 MiB in all"):
            store.put("huge", bytes(5 * MiB))
        assert store.put("a", bytes(2 * MiB)) is False
        assert store.list() == ["a", "b", "c", "small"]

        # Two holes that are not neighbours serve as one.
        store.batch_remove(["a", "c"])
        value = random.randbytes(2 * MiB + 1000)
        assert store.put("large", value, pin="hard")
        assert store.get("large") == value
