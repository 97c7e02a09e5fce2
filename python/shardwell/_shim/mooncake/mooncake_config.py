from shardwell.compat.mooncake.mooncake_config import *  # noqa: F403
