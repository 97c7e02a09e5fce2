"""Reads SGLang's memory pools as layers of pages."""

from typing import Any, NamedTuple, NoReturn

import torch

from ..errors import InvalidArgumentError

# Each page is a key in the store, and smaller ones would cost more in lookups than they save.
_SMALLEST_PAGE = 16


class Pages(NamedTuple):
    """Views of a pool. Each has pages, slots, heads and elements."""

    layers: list[list[Any]]
    """A layer's keys and values, or with MLA its one latent tensor."""

    @property
    def size(self) -> int:
        """Tokens in a page."""
        return int(self.layers[0][0].shape[1])

    @property
    def heads(self) -> int:
        return int(self.layers[0][0].shape[2])

    @property
    def is_mla(self) -> bool:
        return len(self.layers[0]) == 1

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer)

    def numbers(self, slots: Any) -> list[int]:
        """The pages that these slots make up."""
        first = slots[:: self.size] // self.size
        if not torch.equal((first[:, None] * self.size + torch.arange(self.size)).flatten(), slots):
            raise InvalidArgumentError("SGLang named slots that are not whole pages")
        return list(first.tolist())


def refuse(what: str) -> NoReturn:
    raise InvalidArgumentError(f"Shardwell's SGLang plug-ins do not support {what}")


def device_pages(pool: Any) -> Pages:
    check_device_pool(pool)
    if type(pool).__name__ == "MLATokenToKVPool":
        return Pages([[_paged(latent, pool.page_size)] for latent in pool.kv_buffer])
    pairs = zip(pool.k_buffer, pool.v_buffer, strict=True)
    if pool.kv_cache_layout == "hnd":
        return Pages([[tensor.transpose(1, 2) for tensor in pair] for pair in pairs])
    return Pages([[_paged(tensor, pool.page_size) for tensor in pair] for pair in pairs])


def check_device_pool(pool: Any) -> None:
    # Subclasses add state, such as scales or an index, without which the pages are of no use.
    if (kind := type(pool).__name__) not in ("MHATokenToKVPool", "MLATokenToKVPool"):
        refuse(f"the KV pool {kind}")
    if kind == "MHATokenToKVPool" and pool.is_quantized_kv_cache:
        refuse("KV with scales of its own")
    if kind == "MHATokenToKVPool" and pool.kv_cache_layout not in ("nhd", "hnd"):
        refuse(f"the KV layout {pool.kv_cache_layout}")
    _check_page(pool.page_size)


def host_pages(pool: Any) -> Pages:
    if (kind := type(pool).__name__) == "MLATokenToKVPoolHost":
        buffers = [pool.kv_buffer]
    elif kind in ("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost"):
        buffers = [pool.k_buffer, pool.v_buffer]
    else:
        refuse(f"the host pool {kind}")
    _check_page(pool.page_size)
    parts = [_host_layers(buffer, pool.layout, pool.page_size) for buffer in buffers]
    return Pages([list(layer) for layer in zip(*parts, strict=True)])


def _host_layers(buffer: Any, layout: str, page: int) -> list[Any]:
    if layout in ("layer_first", "page_first"):
        return [_paged(layer, page) for layer in buffer.unbind(0 if layout == "layer_first" else 1)]
    if layout == "page_first_direct":
        return list(buffer.unbind(1))
    if layout == "page_head":
        return list(buffer.transpose(1, 2).unbind(3))
    refuse(f"the host layout {layout}")


def _paged(slots: Any, page: int) -> Any:
    return slots[: len(slots) // page * page].unflatten(0, (-1, page))


def _check_page(tokens: int) -> None:
    if tokens < _SMALLEST_PAGE:
        refuse(f"a page size of {tokens}; give --page-size 256, or another from {_SMALLEST_PAGE} on")
