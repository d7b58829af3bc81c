"""Chrome traces from torch.profiler, read without torch."""
