"""What ingresses and replicas share, in Ray's key-value store."""
