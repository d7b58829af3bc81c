"""Whether a card is sound, and whether this machine has what measuring needs."""
