"""Child processes, in which torch, users' code and uploads run apart from the server."""
