"""Long texts whose KV is pinned: their store, their tokens, and the saved format."""
