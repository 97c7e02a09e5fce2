"""A prefill engine's scheduler offers the blocks that each step completes."""

import math
from dataclasses import dataclass
from typing import Any

from ._holds import Holds
from ._messages import Orders, Part
from ._remote import answer, digest, handed_tokens, offer_name
from ._support import Group
from ._tables import handed_blocks


@dataclass
class _Offer:
    request: Any
    name: str
    digest: bytes
    generation: int
    offered_tokens: int = 0


class Offers:
    def __init__(self, address: str, groups: list[Group], block_pool: Any, workers: int) -> None:
        self._address, self._groups, self._null = address, groups, block_pool.null_block.block_id
        self._block_tokens = math.lcm(*(group.block_tokens for group in groups))
        self.holds = Holds(block_pool, workers)
        self._unfinished: dict[str, _Offer] = {}
        self._complete: dict[str, str] = {}
        """The names of the offers that have all their parts, by their requests' ids."""
        self._withdrawn: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.holds or self._withdrawn)

    def admit(self, request: Any, scope: bytes, generation: int) -> None:
        known = request.request_id in self._unfinished or request.request_id in self._complete
        if known or not (name := offer_name(request)):
            return
        if handed_tokens(request):
            self._unfinished[request.request_id] = _Offer(request, name, digest(request, scope), generation)

    def plan(self, step: Any, generation: int, orders: Orders) -> None:
        for request_id in self._unfinished.keys() & step.num_scheduled_tokens.keys():
            offer = self._unfinished[request_id]
            if offer.generation != generation:
                self._withdrawn.append(self._unfinished.pop(request_id).name)
                continue
            wanted = handed_tokens(offer.request)
            end = min(wanted, offer.request.num_computed_tokens + step.num_scheduled_tokens[request_id])
            end -= end % self._block_tokens if end < wanted else 0
            if end <= offer.offered_tokens:
                continue
            blocks = step.kv_connector_block_state.get_block_ids(request_id)
            tables = handed_blocks(self._groups, blocks, self._null, offer.offered_tokens, end)
            for group, table in zip(self._groups, tables, strict=True):
                # Holding what has left the decode engine's window would take more memory than vLLM plans.
                unused = min(len(table), max(0, wanted - (group.window or wanted)) // group.block_tokens)
                table[:unused] = [-1] * unused
            first_digest = None if offer.offered_tokens else offer.digest
            orders.parts.append(
                Part(self.holds.begin(tables), offer.name, first_digest, tables, end == wanted)
            )
            offer.offered_tokens = end
            if end == wanted:
                self._complete[request_id] = self._unfinished.pop(request_id).name
        orders.withdrawn, self._withdrawn = self._withdrawn, []

    def finish(self, request: Any) -> dict[str, Any] | None:
        """The `kv_transfer_params` of the request's answer."""
        self._unfinished.pop(request.request_id, None)
        is_aborted = request.status.name == "FINISHED_ABORTED"
        if (name := self._complete.pop(request.request_id, None)) and not is_aborted:
            return answer(self._address, name)
        if name := offer_name(request):
            self._withdrawn.append(name)
        return None

    def forget_all(self) -> None:
        """The workers have withdrawn them."""
        self._withdrawn += [offer.name for offer in self._unfinished.values()]
        self._unfinished.clear()
        self.holds.release_all()
