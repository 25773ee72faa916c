"""A net as a graph: parsing it, what is known of its values, rewriting it and writing it out."""
