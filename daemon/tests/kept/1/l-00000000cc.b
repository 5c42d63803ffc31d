a snapshot
