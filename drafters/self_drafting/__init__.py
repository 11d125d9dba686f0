"""Ways for a model to draft for itself. The registry has those that `train-drafter` trains."""

from typing import TYPE_CHECKING

from quant.registry import Registry

if TYPE_CHECKING:
    from drafters.self_drafting.base import SelfDrafter

ADAMTP, SBD = "adamtp", "sbd"
SELF_DRAFTERS: "Registry[type[SelfDrafter]]" = Registry(
    {
        ADAMTP: "drafters.self_drafting.adamtp.method:AdaMTP",
        SBD: "drafters.self_drafting.sbd.method:SetBlockDecoding",
    }
)
