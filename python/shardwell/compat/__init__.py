"""Other projects' APIs, translated to Shardwell."""
