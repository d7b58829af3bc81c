"""The code behind a row, as data: its source, its kernels, and what they say about its speed."""
