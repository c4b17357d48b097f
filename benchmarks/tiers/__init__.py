"""What KV tiers and moving with pages save, and what they cost."""
