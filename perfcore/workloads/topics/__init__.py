"""The torch side of the experiments in `experiments/topics`."""
