"""The web server's middleware: who may reach it, and how viewers share it."""
