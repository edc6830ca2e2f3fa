"""Cluster descriptors for ttnn's mock mode, generated from each board's chips, links and harvesting.

The wiring and the masks are those of the example descriptors in tenstorrent/tt-umd.
"""

import json
from typing import Any, NamedTuple

from mmtune.ops.chip import BLACKHOLE, BOARDS

Link = tuple[int, int, int, int]
"""A chip and its first ethernet channel, at each end."""


class Wiring(NamedTuple):
    card_type: str
    card_id: int
    """UMD reads the product from the top bits."""
    cards: tuple[tuple[int, ...], ...]
    harvest_mask: int
    links: tuple[Link, ...] = ()
    channels: int = 2
    """Consecutive channels in each link."""
    coordinates: tuple[tuple[int, int], ...] = ()
    """Where chips that are reached over ethernet are. Only the first half of the chips is then on PCIe."""


def _galaxy_links() -> tuple[Link, ...]:
    """Two halves of 4x4 chips. Chip numbers step by 4 along a tray and by 16 to the next one."""
    links = [(chip, 8, chip + 4, 4) for chip in range(28) if chip % 16 < 12]
    links += [(chip, 8, chip + 1, 8) for chip in (12, 14, 28, 30)]
    links += [(chip, 12, chip + 16, 0) for chip in range(16)]
    return (*links, *((chip, 12, chip + 2, 12) for chip in range(16, 32) if chip % 4 < 2))


_T3K_LINKS = (
    *((local, 8, remote, 0) for local, remote in ((0, 4), (1, 5), (2, 6), (3, 7))),
    *((0, 6, 2, 6), (1, 0, 3, 0), (0, 14, 1, 14), (2, 14, 3, 14), (4, 6, 5, 6), (6, 6, 7, 6)),
)
_T3K_COORDINATES = ((1, 0), (1, 1), (2, 0), (2, 1), (0, 0), (0, 1), (3, 0), (3, 1))
_P150_X4_LINKS = ((0, 4, 2, 4), (1, 4, 3, 4), (0, 8, 3, 8), (1, 8, 2, 8))
_P150_X8_LINKS = (  # the edges of a cube
    *((chip, 4, chip + 1, 4) for chip in (0, 2, 4, 6)),
    *((chip, 6, chip + 2, 6) for chip in (0, 1, 4, 5)),
    *((chip, 8, chip + 4, 8) for chip in (0, 1, 2, 3)),
)
_ONE_HARVESTED_ROW = 0b1


def _p150_host(cards: int, links: tuple[Link, ...], channels: int) -> Wiring:
    return Wiring("p150", 0x40 << 36, tuple((chip,) for chip in range(cards)), 0b11000000, links, channels)


WIRINGS = {
    "n150": Wiring("n150", 0x100018 << 32 << 4, ((0,),), 0b1, coordinates=((0, 0),)),
    "n300": Wiring("n300", 0x100014 << 32 << 4, ((0, 1),), 0b11, ((0, 8, 1, 0),), coordinates=((0, 0), (1, 0))),
    "t3k": Wiring("n300", 0x100014 << 32 << 4, ((0, 4), (1, 5), (2, 6), (3, 7)), 0b11, _T3K_LINKS, 2, _T3K_COORDINATES),
    "galaxy": Wiring("ubb", 0x100035 << 32 << 4, (tuple(range(32)),), 0, _galaxy_links(), 4),
    "p100": Wiring("p100", 0x43 << 36, ((0,),), 0b11000000),
    "p150": Wiring("p150", 0x40 << 36, ((0,),), 0b11000000),
    "p150_x2": _p150_host(2, ((0, 4, 1, 4),), channels=4),
    "p150_x4": _p150_host(4, _P150_X4_LINKS, channels=4),
    "p150_x8": _p150_host(8, _P150_X8_LINKS, channels=2),
    "p300": Wiring("p300", 0x45 << 36, ((0, 1),), 0b11000000, ((0, 2, 1, 8),)),
}


def descriptor(board: str, dispatch: str | None = None) -> str:
    """Return the board as YAML, of which JSON is a subset, for a process that will open it with `dispatch`."""
    wiring, arch = WIRINGS[board], BOARDS[board].arch
    chips = sorted(chip for card in wiring.cards for chip in card)
    harvesting: dict[str, Any] = {"noc_translation": True, "harvest_mask": wiring.harvest_mask}
    if wiring.card_type == "n300" and dispatch != "worker":
        # ttnn checks a mock's programs against the grid of worker dispatch, however the device was opened. With one
        # more row of cores, that is the 8x8 which a real n300 has under ethernet dispatch.
        harvesting["harvest_mask"] = _ONE_HARVESTED_ROW
    if arch == BLACKHOLE:
        lacks = {"dram": 0b1000, "eth": 0x3FFF} if board == "p100" else {"dram": 0, "eth": 0x120}
        harvesting |= {f"{part}_harvesting_mask": mask for part, mask in (lacks | {"pcie": 0b10}).items()}
    on_pcie = chips[: max(1, len(chips) // 2)] if wiring.coordinates else chips
    cluster = {
        "arch": dict.fromkeys(chips, arch),
        "chips": {chip: [x, y, 0, 0] for chip, (x, y) in enumerate(wiring.coordinates)},
        "chip_unique_ids": {chip: 1000 + chip for chip in chips},
        "chips_with_mmio": [{chip: chip} for chip in on_pcie],
        "ethernet_connections": [
            [{"chip": a, "chan": a_channel + lane}, {"chip": b, "chan": b_channel + lane}]
            for a, a_channel, b, b_channel in wiring.links
            for lane in range(wiring.channels)
        ],
        "harvesting": dict.fromkeys(chips, harvesting),
        "boards": [
            [{"board_id": wiring.card_id + index}, {"board_type": wiring.card_type}, {"chips": card}]
            for index, card in enumerate(wiring.cards)
        ],
    }
    if board == "galaxy":  # the PCI bus tells ttnn each chip's tray and its place on it
        cluster["chip_to_bus_id"] = {chip: hex((0xC0, 0x40, 0x00, 0x80)[chip % 4] + chip // 4 + 1) for chip in chips}
    if board == "p300":
        cluster["asic_locations"] = {chip: chip for chip in chips}
        cluster["harvesting"] = {0: harvesting, 1: harvesting | {"pcie_harvesting_mask": 0b01}}
    return json.dumps(cluster)
