"""What a variant's code says about its speed, and what cannot be shown of it."""

from perfcore import units
from perfcore.analysis.code.instructions import counted
from perfcore.analysis.code.listing import LIBRARY, Code, Kernel
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.occupancy import SM_LIMITS
from perfcore.findings import Finding
from perfcore.hardware.device import Device

_MOST_OPERATORS = 8
RESOURCES = {
    "warps": "warp slots",
    "blocks": "block slots",
    "registers": "registers",
    "shared memory": "shared memory",
}


def launches(code: Code) -> Finding | None:
    """What one call runs: kernels whose code is here, and PyTorch's operators."""
    own = sum(kernel.launches for kernel in code.kernels if kernel.origin != LIBRARY)
    calls, finding = sum(code.operators.values()), Finding("", "launches")
    if own:
        origins = [*dict.fromkeys(k.origin for k in code.kernels if k.origin != LIBRARY)]
        said = "One call launches {own:kernel}, from {origins}."
        finding = finding.with_detail(said, own=own, origins=origins)
    elif code.generated:
        finding = finding.with_detail("One call runs the code that torch.compile generated.")
    if calls:
        commonest = sorted(code.operators.items(), key=lambda item: -item[1])
        names = [f"`{name.removeprefix('aten::')}`" + f" ×{n}" * (n > 1) for name, n in commonest]
        if len(names) > _MOST_OPERATORS:
            names[_MOST_OPERATORS - 1 :] = [f"{len(names) - _MOST_OPERATORS + 1} others"]
        lead = "It also runs" if own or code.generated else "One call runs"
        said = f"{lead} {{calls:PyTorch operator}}: {{names}}."
        finding = finding.with_detail(said, calls=calls, names=names)
        if calls > 1 and not (own or code.generated):
            said = "Nothing fuses them, so each reads its inputs from memory and writes its result."
            finding = finding.with_detail(said)
    return finding if finding.detail else None


def why_no_listing(code: Code, device: Device) -> str:
    """For the part of a call that has no PTX or SASS here."""
    if not device.is_gpu:
        return "PTX, SASS and occupancy belong to a GPU, and this device is a CPU."
    if not code.operators:
        return "" if code.kernels else "No kernel of this variant can be shown."
    said = (
        "The kernels of PyTorch's operators come compiled, in ATen, cuBLAS or cuDNN, so their "
        "source, PTX and SASS cannot be shown."
    )
    if not any(kernel.origin == LIBRARY for kernel in code.kernels):
        said += " Only a profile on the card gives their names, grids and occupancy."
    return said


def residence(kernel: Kernel, device: Device, sm_count: int) -> Finding:
    """Its occupancy, what limits that, and its waves on `sm_count` SMs."""
    finding, resident = Finding(kernel.name, "occupancy"), kernel.occupancy(device)
    finding = finding.with_detail("The grid is {blocks:block}.", blocks=kernel.blocks)
    if resident is None:
        unknown = "Its profile lacks the registers and shared memory"
        if device.capability not in SM_LIMITS:
            unknown = "There is no table of this architecture's limits"
        return finding.with_detail(f"{unknown}, so its occupancy is not known.")
    limits = [RESOURCES[name] for name in resident.limited_by]
    if (waves := resident.waves(kernel.blocks, sm_count)) is None:
        return finding.with_detail("One block needs more {limits} than an SM has.", limits=limits)
    finding = finding.with_detail(
        "A block has {threads:thread} with {registers:register} each, and {shared} "
        "shared memory. An SM holds {resident:block} at once, limited by {limits}: "
        "**{occupancy_share} theoretical occupancy**, or {warps} of its {most_warps} warps. "
        "On {sms} SMs the grid is "
        + ("**{waves:,.2f} waves**." if waves >= 0.01 else "**{waves:.1g} waves**."),
        threads=kernel.threads,
        registers=kernel.registers,
        shared=f"{kernel.shared_bytes:,} bytes of" if kernel.shared_bytes else "no",
        resident=resident.blocks_per_sm,
        limits=limits,
        occupancy_share=resident.share,
        warps=resident.blocks_per_sm * resident.warps_per_block,
        most_warps=resident.most_warps,
        sms=sm_count,
        waves=waves,
    )
    room = resident.blocks_per_sm * sm_count
    if waves > 1 and (last := kernel.blocks % room):
        said = "The last wave has {last:block}, in room for {room:,}."
        finding = finding.with_detail(said, last=last, room=room)
    elif kernel.blocks < sm_count:
        finding = finding.with_detail("It leaves {idle:SM} idle.", idle=sm_count - kernel.blocks)
    elif kernel.blocks == sm_count:
        said = "That is a block for each SM. If the kernel is persistent, each takes several tiles."
        finding = finding.with_detail(said)
    if kernel.blocks and (busiest := ceil_div(kernel.blocks, sm_count)) < resident.blocks_per_sm:
        said = "With at most {busiest:block} on an SM, it achieves {reached_share} or less."
        reached_share = resident.share * busiest / resident.blocks_per_sm
        finding = finding.with_detail(said, busiest=busiest, reached_share=reached_share)
    if kernel.spill_bytes:
        said = "Each thread keeps {spilled:,} bytes in local memory: spilled registers, or arrays."
        finding = finding.with_detail(said, spilled=kernel.spill_bytes)
    return finding


def instructions(listing: str) -> dict[str, str]:
    """Each kind that it has in words, after "all"."""
    nouns = {"all": "instruction", "tensor core": "tensor-core instruction"}
    nouns["local memory"] = "local load or store"
    plurals = {"local memory": "local loads and stores"}
    return {
        kind: units.count(count, nouns.get(kind, kind), plurals.get(kind, ""))
        for kind, count in counted(listing).items()
        if count
    }
