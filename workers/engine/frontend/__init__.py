"""Runs in an ingress: vLLM's routes, tokenizer and detokenizer."""
