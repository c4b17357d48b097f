"""The KV cache: its pages, their groups, and their way in and out."""
