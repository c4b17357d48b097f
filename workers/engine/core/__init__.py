"""Runs in a replica: vLLM's scheduler, over our stages."""
