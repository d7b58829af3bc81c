"""The Your model page. Notebooks share its `charts`, `layer_groups` and `takeaways`."""
