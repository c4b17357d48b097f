"""What the measurements share: servers, clients and prompts."""
