"""A host's part in moving pages: to other replicas, to its own memory and to a folder, and back."""
