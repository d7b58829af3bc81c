"""From a user's torch code to ATen calls and live tensors, and from those to a prediction.

`setup`, `results` and `advice` need no torch. The rest runs beside the user's code.
"""
