"""Ties vLLM's prefix cache to the other places where pages can be: tiers, and other replicas."""
