"""Images: their encoders, and how their embeddings and positions enter a step."""
