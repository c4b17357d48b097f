"""Several models at one address, and changes to a server that is running."""
