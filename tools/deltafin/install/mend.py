"""Bringing the converted spines back in step with the released one, after a download."""

from deltafin.install import locks
from deltafin.install.convert import convert_units
from deltafin.install.remove import replace_bf16_by_packed
from deltafin.install.store import Install
from deltafin.spines import SpineKind


def mend_spines(install: Install) -> None:
    """Convert again what was found damaged, or was made from bytes that have been repaired since.

    A bf16 unit comes back from its packed one. A packed unit that stands alone is mended by way of a bf16 one.
    """

    def spoiled(kind: SpineKind) -> list[int]:
        if kind is SpineKind.BF16:
            return [] if install.manifest.bf16_removed else install.missing_units(kind)
        if kind is SpineKind.PACKED and install.manifest.bf16_removed:
            return install.missing_units(kind)
        begun = filter(install.spines[kind].has_file, install.units)
        return [unit for unit in begun if install.tensors(kind, unit) is None]

    for kind in SpineKind:
        if units := [unit for unit in spoiled(kind) if not install.manifest.worker or install.exact_tensors(unit)]:
            with locks.working_on(install.settings, locks.CONVERT):
                convert_units(install, kind, units)
    if install.manifest.bf16_removed and install.has_files(SpineKind.BF16):
        with locks.working_on(install.settings, locks.CONVERT):
            replace_bf16_by_packed(install)
