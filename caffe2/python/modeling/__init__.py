"""How a model's parameters are described, initialized and shared, and modifiers of finished nets."""
