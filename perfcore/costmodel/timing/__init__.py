"""How long each kind of kernel takes on a card, and why."""
