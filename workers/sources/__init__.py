"""Where a model's files come from: a folder, Hugging Face, or an object store."""
