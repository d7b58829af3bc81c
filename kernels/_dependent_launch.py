"""Programmatic dependent launch: a kernel that starts before the one ahead of it has ended.

Ordinarily DRAM idles at each boundary, while one kernel's last programs finish and the next one's
first are launched. On Hopper, the next kernel's programs can take each place on an SM as it comes
free. They may read what no kernel writes, such as weights, and must then wait.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def dependent_launch(wanted: bool) -> dict[str, bool]:
    """The arguments of a launch, for a kernel that passes its DEPENDENT to `wait_for_inputs`."""
    dependent = wanted and not triton.knobs.runtime.interpret
    return {"DEPENDENT": dependent, "launch_pdl": dependent}


@triton.jit
def wait_for_inputs(DEPENDENT: tl.constexpr) -> None:
    """Let the next kernel start, and wait until those before this one have ended.

    The next starts only when all of this one's programs have, so it cannot keep them off the SMs.
    """
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
