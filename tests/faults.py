"""What the tests and `faulty_worker` agree on."""

_NAMES = ("assert", "segfault", "chatter", "compiler", "poison", "hoard")
FAULTS = {name: k for k, name in enumerate(_NAMES, start=901)}  # a matmul's k


def limit_s(point=None):
    """Short only for a point that will hang, so that a busy machine fails no other."""
    hangs = point and point.params.get("k") == FAULTS["chatter"]
    return 1 if hangs and "triton" in point.variants else 60
