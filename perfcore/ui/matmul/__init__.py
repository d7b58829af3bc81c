"""The Matmul page's own views."""
