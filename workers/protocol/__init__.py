"""What processes say to each other, and the links that carry it."""
