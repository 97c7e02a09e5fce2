"""`shardwell import`, `export` and `ls`."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwell
from cluster import PROGRAM
from tensors import DTYPES, NEWER_DTYPES, random_bits, same_bits

INDEX = "model.safetensors.index.json"


@pytest.fixture
def cli(shared_cluster):
    def run(*arguments, fails=False):
        command = [PROGRAM, *arguments, "--masters", shared_cluster.masters]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == fails and "panic" not in result.stderr, result.stderr
        return result.stderr if fails else result.stdout

    yield run
    for version in shared_cluster.observer.versions():
        shared_cluster.observer.remove_versions(version.model)


def assert_same(got, expected):
    assert got.keys() == expected.keys() and all(same_bits(got[name], expected[name]) for name in got)


def test_a_file_becomes_a_folder_and_then_a_file_again(cli, tmp_path):
    tensors = {f"{dtype}/{s}": random_bits(s, dtype) for dtype in DTYPES for s in [(), (3, 0), (5, 7)]}
    tensors["larger than one piece"] = random_bits((3, 6 << 20))
    save_file(tensors, tmp_path / "first.safetensors")
    cli("import", tmp_path / "first.safetensors")
    cli("export", "first", tmp_path / "folder", "--max-file-size", "1kb")
    homes = json.loads((tmp_path / "folder" / INDEX).read_text())["weight_map"]
    assert len(set(homes.values())) > 2
    assert_same({name: load_file(tmp_path / "folder" / file)[name] for name, file in homes.items()}, tensors)

    cli("import", tmp_path / "folder", "--model", "first")
    cli("export", "first", tmp_path / "again.safetensors", "--step", "1")
    assert_same(load_file(tmp_path / "again.safetensors"), tensors)
    assert "already exists" in cli("export", "first", tmp_path / "folder", fails=True)
    assert "no step 5" in cli("export", "first", tmp_path / "none", "--step", "5", fails=True)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["again", "first", "folder"]


def test_microscaling_tensors_have_the_shapes_that_torch_gives_them(cli, shared_cluster, tmp_path):
    tensors = {
        f"{dtype}/{s}": random_bits(s, dtype) for dtype in NEWER_DTYPES for s in [(1,), (3, 0), (5, 7)]
    }
    save_file(tensors, tmp_path / "mx.safetensors")
    cli("import", tmp_path / "mx.safetensors")
    pulled = {name: random_bits(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    shared_cluster.observer.pull("mx", pulled)
    assert_same(pulled, tensors)
    cli("export", "mx", tmp_path / "again.safetensors")
    assert_same(load_file(tmp_path / "again.safetensors"), tensors)

    shared_cluster.observer.publish("mx", 1, {"pair": random_bits((), torch.float4_e2m1fn_x2)})
    assert 'cannot hold tensor "pair" of float4_e2m1fn_x2' in cli("export", "mx", tmp_path / "no", fails=True)


def test_six_bit_values_are_carried_in_fours(cli, shared_cluster, tmp_path):
    header = {
        name: {"dtype": name, "shape": [2, 4], "data_offsets": [at, at + 6]}
        for name, at in [("F6_E2M3", 0), ("F6_E3M2", 6)]
    }
    text = json.dumps(header).encode()
    (tmp_path / "six.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(12)))
    cli("import", tmp_path / "six.safetensors")
    assert shared_cluster.observer.version("six").tensors["F6_E3M2"] == shardwell.TensorSpec(
        "float6_e3m2fn_x4", (2, 1)
    )
    cli("export", "six", tmp_path / "again.safetensors")
    again = (tmp_path / "again.safetensors").read_bytes()
    assert again[-12:] == bytes(range(12)) and header.items() <= json.loads(again[8:-12]).items()


@pytest.mark.parametrize(("dtype", "shape"), [("F4", [2, 3]), ("F6_E2M3", [2, 2]), ("F6_E3M2", [4, 1])])
def test_values_that_straddle_bytes_are_refused_by_name(cli, tmp_path, dtype, shape):
    header = json.dumps({"odd": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    assert f'tensor "odd" has type {dtype}' in cli("import", tmp_path / "m.safetensors", fails=True)


def test_ls_shows_versions_and_tensors_as_text(cli, shared_cluster):
    shared_cluster.observer.publish("m\x1b[2J", 4, {"a\nb": torch.ones(2, 3)})
    assert json.loads(cli("ls", "--json"))["versions"] == [
        {"model": "m\x1b[2J", "step": 4, "tensors": 1, "bytes": 24}
    ]
    assert cli("ls").splitlines()[1].split()[:3] == ["m\\u{1b}[2J", "4", "1"]
    assert cli("ls", "m\x1b[2J").splitlines()[4].split()[:4] == ["a\\nb", "float32", "[2,", "3]"]
    assert "unknown" in cli("ls", "unknown", "--step", "1", fails=True)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("b.safetensors", lambda data: data[:-1], "cut short"),
        ("b.safetensors", lambda data: data[:20], "cut short"),
        ("b.safetensors", lambda data: b"", "only 0 bytes"),
        ("b.safetensors", lambda data: data + b"x", "after its last tensor"),
        ("b.safetensors", lambda data: data.replace(b"[4]", b"[5]"), "malformed"),
        ("b.safetensors", lambda data: data.replace(b'"b"', b'"a"'), "in both"),
        ("b.safetensors", lambda data: b"version https://git-lfs", "Git LFS"),
        ("b.safetensors", lambda data: b"<html>" * 9, "not a safetensors file"),
        (INDEX, lambda data: data[:-3], INDEX),
        (INDEX, lambda data: data.replace(b"b.safe", b"c.safe"), "c.safetensors"),
        (INDEX, lambda data: data.replace(b"b.safe", b"../b.safe"), "not a file in its folder"),
        (INDEX, lambda data: data.replace(b'"b"', b'"c"'), "lacks it"),
    ],
)
def test_a_damaged_folder_is_named_and_publishes_nothing(cli, tmp_path, file, damage, cause):
    for name in "ab":
        save_file({name: torch.ones(4)}, tmp_path / f"{name}.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}}))
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    assert cause in cli("import", tmp_path, fails=True)
    assert json.loads(cli("ls", "--json"))["versions"] == []


@pytest.mark.parametrize(
    "index", [None, "consolidated.safetensors.index.json", "diffusion_model.safetensors.index.fp16.json"]
)
def test_a_folder_that_lacks_a_shard_is_refused_whatever_its_index_is_called(cli, tmp_path, index):
    homes = {name: f"part-0000{number}-of-00003.safetensors" for number, name in enumerate("abc", 1)}
    for name, file in homes.items():
        save_file({name: torch.ones(4)}, tmp_path / file)
    if index:
        (tmp_path / index).write_text(json.dumps({"weight_map": homes}))
        save_file({"unlisted": torch.ones(4)}, tmp_path / "adapter.safetensors")
    cli("import", tmp_path, "--model", "m")
    (tmp_path / homes["c"]).unlink()
    assert ("00003-of" if index else "lacks file 3 of 3") in cli("import", tmp_path, fails=True)
    assert [version["tensors"] for version in json.loads(cli("ls", "--json"))["versions"]] == [3]


def test_of_two_indexes_one_must_be_named(cli, tmp_path):
    for name in "ab":
        save_file({name: torch.ones(4)}, tmp_path / f"{name}.safetensors")
        index = tmp_path / f"{name}.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors"}}))
    assert "import one of those" in cli("import", tmp_path, fails=True)
    cli("import", index, "--model", "m")
    assert [version["tensors"] for version in json.loads(cli("ls", "--json"))["versions"]] == [1]


def test_rm_removes_a_step_or_a_model(cli, shared_cluster):
    for step in 1, 2:
        shared_cluster.observer.publish("m", step, {"a": torch.ones(2)})
    assert cli("rm", "--model", "m", "--step", "2") == "Removed 1\n"
    assert json.loads(cli("ls", "m", "--json"))["step"] == 1
    assert cli("rm", "--model", "m") == "Removed 1\n"
    assert "not found" in cli("rm", "--model", "m", fails=True)
