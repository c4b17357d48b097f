"""LoRA adapters: reading them, seating them on the devices, and applying them."""
