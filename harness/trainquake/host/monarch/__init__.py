"""The Monarch side of `orchestrator = "monarch"`. It runs on the hosts, and needs only Monarch there."""
