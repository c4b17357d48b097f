"""A driver's books on the pages that leave its devices or come to them."""
