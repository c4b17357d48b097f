"""A trainer's side of an update. It imports neither Ray, JAX nor vLLM, unless it is given JAX's arrays."""
