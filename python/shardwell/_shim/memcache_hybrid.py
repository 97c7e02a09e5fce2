from shardwell.compat.memcache import *  # noqa: F403
