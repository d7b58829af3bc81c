"""The tables of a trace by name. It imports nothing, so that `--help` needs no NumPy."""

# Each is this attribute of a `Report`.
TABLES = {
    "ops": "ops",
    "shapes": "ops_by_shape",
    "kernels": "kernels",
    "annotations": "annotations",
    "layers": "layers",
    "roofline": "roofline.rows",
    "uncovered": "roofline.uncovered",
    "slower": "slower",
    "findings": "evidence",
    "ranks": "ranks",
    "steps": "steps",
    "gaps": "gaps",
}
