"""From a user's torch code to ATen calls and live tensors. Runs only in child processes."""
