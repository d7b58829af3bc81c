"""Starting the web server and deciding who may reach it."""
