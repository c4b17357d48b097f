"""The controller's side of what tenants store: responses, conversations, files and batches."""
