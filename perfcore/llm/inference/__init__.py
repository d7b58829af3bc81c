"""Prefill and decode of a language model on one card or several: time and memory."""
