"""What a request's `kv_transfer_params` say about the engine at the other end of its hand-over."""

import hashlib
import json
from typing import Any, NamedTuple

from vllm.logger import init_logger

from .. import _native

logger = init_logger("vllm.shardwell")

_MAX_TEXT = 256


class Prefill(NamedTuple):
    """Where a decode engine gets a request's KV."""

    address: str
    name: str
    is_due: bool
    """Whether the prefill engine has answered already."""


def _params(request: Any) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def _text(value: Any) -> str | None:
    is_usable = isinstance(value, str) and 0 < len(value) <= _MAX_TEXT and value.isprintable()
    return value if is_usable else None


def offer_name(request: Any) -> str | None:
    """The name under which a prefill engine offers the request, if that is asked of it."""
    if not (params := _params(request)).get("do_remote_decode"):
        return None
    return _text(params.get("transfer_id")) or hashlib.sha256(request.request_id.encode()).hexdigest()


def answer(address: str, name: str) -> dict[str, Any]:
    """What a prefill engine's answer carries, for the router to pass on."""
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_address": address,
        "transfer_id": name,
        "is_prefilled": True,
    }


def prefill_of(request: Any) -> Prefill | None:
    if not (params := _params(request)).get("do_remote_prefill"):
        return None
    address, name = _text(params.get("remote_address")), _text(params.get("transfer_id"))
    if not address or not name:
        logger.warning_once(
            "Shardwell computes prompts whose kv_transfer_params lack remote_address or transfer_id"
        )
        return None
    return Prefill(address, name, bool(params.get("is_prefilled")))


def handed_tokens(request: Any) -> int:
    """vLLM always computes the last token. Embeddings in place of tokens have no cheap digest."""
    has_tokens = request.prompt_token_ids is not None and request.prompt_embeds is None
    return request.num_prompt_tokens - 1 if has_tokens else 0


def digest(request: Any, scope: bytes) -> bytes:
    """Equal in two engines if the prompt's KV is."""
    media = [
        (item.identifier, item.mm_position.offset, item.mm_position.length) for item in request.mm_features
    ]
    rest = json.dumps([media, request.cache_salt, request.num_prompt_tokens]).encode()
    tokens = _native.pack_tokens(list(request.prompt_token_ids))
    return hashlib.sha256(hashlib.sha256(scope).digest() + rest + tokens).digest()
