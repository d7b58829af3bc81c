"""The roofline: the least time that arithmetic and memory traffic allow."""


def roofline_s(
    flops: float, traffic_bytes: float, peak_flops_per_s: float, bandwidth_bytes_per_s: float
) -> float:
    return max(flops / peak_flops_per_s, traffic_bytes / bandwidth_bytes_per_s)


def ridge_flops_per_byte(peak_flops_per_s: float, bandwidth_bytes_per_s: float) -> float:
    """The intensity above which arithmetic, not traffic, is the limit."""
    return peak_flops_per_s / bandwidth_bytes_per_s


def attainable_flops_per_s(
    intensity_flops_per_byte: float, peak_flops_per_s: float, bandwidth_bytes_per_s: float
) -> float:
    return min(peak_flops_per_s, intensity_flops_per_byte * bandwidth_bytes_per_s)
