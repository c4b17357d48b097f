"""LoRA adapters: reading them, placing them on the devices, and applying them."""
