"""The host's side of a workspace: file trees, what a jail changed, and snapshots."""
