"""The views of the Inference page."""
