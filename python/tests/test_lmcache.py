from types import SimpleNamespace

import pytest
import torch

from paged import FORMATS, MLA_FORMATS, allocated
from shardwell.compat.lmcache import (
    EngineGroupInfo,
    EngineKVFormat,
    EngineType,
    GPUCacheContext,
    KVLayerGroupsManager,
    _TempGPUBuffer,
)


def handles(tensors):
    if isinstance(tensors, torch.Tensor):
        return SimpleNamespace(to_tensor=lambda: tensors)
    return [handles(item) for item in tensors]


def layer(slots=16, heads=8, dtype=torch.bfloat16):
    return torch.empty(2, 4, slots, heads, 64, dtype=dtype)


@pytest.mark.parametrize("name", [*FORMATS, *MLA_FORMATS])
def test_every_format_has_the_same_geometry(name):
    parts, heads = (1, 1) if name in MLA_FORMATS else (2, 5)
    tensors = allocated((FORMATS | MLA_FORMATS)[name](torch.empty(3, parts, 7, 4, heads, 6)))
    manager = KVLayerGroupsManager(tensors, [EngineKVFormat[name]] * 3, lmcache_tokens_per_chunk=8)
    kv_size = 1 if name.endswith(("CS", "TWO_HS")) else parts
    blocks = (28, 1) if "NBBS" in name else (7, 4)
    [group] = manager.kernel_groups
    assert group.shape_desc[:7] == (kv_size, 3, *blocks, heads, 6 * parts // kv_size, 4)
    assert _TempGPUBuffer(manager, 8, "cpu").get_cache_size_per_token() == 3 * parts * heads * 6 * 4


SGLANG = {"engine_type": EngineType.SGLANG}
HND, PAGED = {"kv_layout": "HND"}, {"tokens_per_block": 4}


@pytest.mark.parametrize(
    ("tensors", "hints", "options", "number", "shape"),
    [
        ([torch.empty(2, 2, 4, 5, 6)], {}, {}, 1, "1 x [2, 2, 4, 5, 6]"),
        ([torch.empty(7, 2, 4, 5, 6).transpose(0, 1)], {}, {}, 2, "1 x [7, 2, 4, 5, 6]"),
        ([torch.empty(2, 7, 5, 4, 6).transpose(2, 3)], HND, {}, 6, "1 x [2, 7, 5, 4, 6]"),
        ([torch.empty(7, 2, 5, 4, 6)], HND, {}, 7, "1 x [7, 2, 5, 4, 6]"),
        ([torch.empty(7, 3, 2, 4, 5, 6)], {}, {}, 0, "[7, 3, 2, 4, 5, 6]"),
        ([torch.empty(7, 4, 1, 6)], {}, {}, 13, "1 x [7, 4, 1, 6]"),
        ([torch.empty(7, 5, 4, 6)], HND, {}, 12, "1 x [7, 5, 4, 6]"),
        ([torch.empty(7, 9, 6)[:, :4]], {}, {}, 3, "1 x [7, 4, 6]"),
        ([torch.empty(7, 4, 132, dtype=torch.uint8)], {}, {}, 14, "1 x [7, BSV, BSS]"),
        ([[torch.empty(8, 5, 6)]] * 2, {}, SGLANG, 4, "2 x 1 x [8, 5, 6]"),
        ([torch.empty(8, 1, 6)], {}, SGLANG, 5, "1 x [8, 1, 6]"),
        ([torch.empty(8, 1, 6)], PAGED, SGLANG, 3, "1 x [2, 4, 6]"),
        ([torch.empty(8, 5, 6)] * 4, PAGED | {"kv_list_layout": "k_v"}, SGLANG, 9, "2 x 2 x [2, 4, 5, 6]"),
        ([torch.empty(8, 5, 6)] * 4, PAGED, SGLANG, 18, "4 x [2, 4, 5, 6]"),
    ],
)
def test_formats_are_detected(tensors, hints, options, number, shape):
    [report] = GPUCacheContext(handles(tensors), 8, hints, **options).report_status()["kernel_groups"]
    assert (report["engine_kv_format"], report["engine_kv_concrete_shape"]) == (
        EngineKVFormat(number).name,
        shape,
    )
    assert report["is_mla"] is (number in (3, 5, 14))


def test_groups_windows_and_compression_shape_the_staging():
    tensors = [layer(), layer(8), layer(heads=16, dtype=torch.float16), layer(), layer(), layer()]
    infos = [
        EngineGroupInfo(0, (0, 3), extra_object_group_tag=1),
        EngineGroupInfo(1, (1,), tokens_per_block=16),
        EngineGroupInfo(0, (2,)),
        EngineGroupInfo(2, (4,), sw_size_tokens=32),
    ]
    context = GPUCacheContext(handles(tensors), engine_group_infos=infos, separate_object_groups=True)
    assert context.kv_layer_groups_manager.object_groups == [([1, 2], -1), ([3], 1), ([0], -1)]
    views = [context.get_temp_kernel_group_buffer(1, group) for group in range(4)]
    assert [v.shape for v in views] == [
        (2, 2, 256, 512),
        (2, 1, 128, 512),
        (2, 1, 256, 1024),
        (2, 1, 32, 512),
    ]
    packed = context.get_temp_object_group_buffer(1, 0)
    assert (packed.data_ptr(), packed.nbytes) == (views[1].data_ptr(), views[1].nbytes + views[2].nbytes)
    assert views[3].data_ptr() == packed.data_ptr() + packed.nbytes
    assert context.get_kernel_group_kv_pointers(0).tolist() == [tensors[n].data_ptr() for n in (0, 3)]
    assert context.cache_size_per_token() == sum(view.nbytes for view in views) // 256
    whole = GPUCacheContext(handles(tensors), engine_group_infos=infos, full_sw_kv=True)
    assert whole.get_kernel_group_shape_dtype(512, 3) == ((2, 1, 512, 512), torch.bfloat16)


@pytest.mark.parametrize(
    ("infos", "cause"),
    [
        ([EngineGroupInfo(0, (0,), tokens_per_block=24)], "must be a multiple of"),
        ([EngineGroupInfo(0, (0,), tokens_per_block=48)], "must be a multiple of"),
        ([EngineGroupInfo(0, (0,), sw_size_tokens=20)], "must be a multiple of"),
        ([EngineGroupInfo(0, (0, 1))], "kernel groups are"),
        ([EngineGroupInfo(0, (1,)), EngineGroupInfo(1, (0,))], "kernel groups are"),
    ],
)
def test_infos_that_do_not_fit_are_refused(infos, cause):
    with pytest.raises(ValueError, match=cause):
        KVLayerGroupsManager([layer(), layer(heads=2)], [1, 1], infos)


def test_pointers_have_keys_first_and_closing_closes_once():
    tensors, closed = [torch.empty(8, 5, 6) for _ in range(4)], []
    wrapped = handles(tensors)
    wrapped[1].close = lambda: closed.append(1)
    context = GPUCacheContext(wrapped, 8, PAGED | {"kv_list_layout": "k_v"}, **SGLANG)
    assert context.get_kernel_group_kv_pointers(0).tolist() == [tensor.data_ptr() for tensor in tensors]
    context.close()
    context.close()
    assert closed == [1]
