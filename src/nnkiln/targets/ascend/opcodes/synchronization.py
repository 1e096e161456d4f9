"""Flags and barriers. `ordering` gives them their effect."""

from __future__ import annotations

from nnkiln.core.ops import REQUIRED
from nnkiln.targets.ascend.opcodes.table import Opcode, enter

# The pipes that have a barrier of their own. The others need BAR_ALL.
BARRIERS = {"V": "BAR_V", "M": "BAR_M"}
_FLAG = {"source": REQUIRED, "target": REQUIRED, "event": REQUIRED}

enter(
    Opcode(
        "SYNC_SRC",
        "sync",
        "any",
        lambda it: it.attrs["source"],
        "",
        "",
        "Sets the flag once all earlier work of the source pipe is done.",
        _FLAG,
        sync="set",
    ),
    Opcode(
        "SYNC_DST",
        "sync",
        "any",
        lambda it: it.attrs["target"],
        "",
        "",
        "Holds later work of the target pipe until the flag is set, and clears it.",
        _FLAG,
        sync="wait",
    ),
    Opcode(
        "CV_SYNC_SRC",
        "sync",
        "any",
        lambda it: it.attrs["source"],
        "",
        "",
        "Signals the other side of the cluster once all earlier work of the source pipe is done.",
        {"source": REQUIRED, "event": REQUIRED},
        is_inferred=True,
        sync="cross_set",
    ),
    Opcode(
        "CV_SYNC_DST",
        "sync",
        "any",
        lambda it: it.attrs["target"],
        "",
        "",
        "Holds later work of the target pipe until the other side of the cluster has signalled.",
        {"target": REQUIRED, "event": REQUIRED},
        is_inferred=True,
        sync="cross_wait",
    ),
    Opcode(
        "BAR_V", "sync", "aiv", "V", "", "", "Later vector work waits for earlier.", sync="barrier"
    ),
    Opcode(
        "BAR_M", "sync", "aic", "M", "", "", "Later cube work waits for earlier.", sync="barrier"
    ),
    Opcode(
        "BAR_ALL",
        "sync",
        "any",
        "ALL",
        "",
        "",
        "Later work on any pipe starts only after all that this core issued before.",
        is_inferred=True,
        sync="barrier",
    ),
)
