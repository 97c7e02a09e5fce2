"""What the KV plug-ins of all engines have in common. Nothing here imports an engine."""
