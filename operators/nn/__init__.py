"""The layers and losses of neural nets."""
