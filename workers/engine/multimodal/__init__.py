"""Images: an ingress fetches and processes them, and a replica has them encoded."""
