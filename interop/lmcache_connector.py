"""LMCache's connector for vLLM 0.34, with a field that LMCache 0.5.7 reads and that vLLM has dropped."""

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
from vllm.v1.core.sched.output import CachedRequestData

__all__ = ["LMCacheMPConnector"]

# vLLM now sends a resumed request as a new one.
CachedRequestData.resumed_req_ids = frozenset()
