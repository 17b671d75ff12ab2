"""The kinds of spine: the ways in which the weights that every token reads may be stored."""

from enum import StrEnum


class SpineKind(StrEnum):
    """From the largest and most exact to the smallest. `checkpoint.layout` has the format of each one's rows."""

    BF16 = "bf16"  # as released
    PACKED = "packed"  # the same values in fewer bytes
    INT8 = "int8"
    INT6 = "int6"
    INT4 = "int4"

    @property
    def values(self) -> str:
        """Names the weights' values. Spines that share it give the same bits, and so share their saved states."""
        return SpineKind.BF16.value if self is SpineKind.PACKED else self.value

    @property
    def is_lossy(self) -> bool:
        return self.values != SpineKind.BF16


AUTO_ORDER = (SpineKind.INT8, SpineKind.PACKED, SpineKind.BF16)  # K3_SPINE=auto takes the first that is complete
