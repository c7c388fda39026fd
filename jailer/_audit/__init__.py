"""The audit record, events for hooks, and the search for leaked credentials."""
