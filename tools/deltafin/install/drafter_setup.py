"""When setup fetches the drafter: by itself for an adopted folder, or else after the model."""

import contextlib
from collections.abc import Iterator

from deltafin.checkpoint.config import ModelConfig
from deltafin.console import say
from deltafin.install import locks
from deltafin.install.choice import SetupOptions, require_wanted_release
from deltafin.install.drafter_download import DrafterDownload
from deltafin.install.drives import Drives
from deltafin.install.manifest import Manifest
from deltafin.install.plan import Plan, plan_extra
from deltafin.install.store import Install, locked_install, open_install
from deltafin.settings import Settings


def wants_only_drafter(settings: Settings, options: SetupOptions) -> bool:
    """An adopted folder has nothing else to fetch. Any other install first gets whatever it still lacks."""
    if not options.drafter or options.names_weights:
        return False
    manifest = Manifest.load(settings)
    install = open_install(settings) if manifest and manifest.folder else None
    return install is not None and all(map(install.exact_tensors, install.units))


def preview_drafter(settings: Settings, options: SetupOptions, config: ModelConfig) -> Plan:
    """The plan for the drafter alone. `config` is the model's."""
    manifest, install = Manifest.load(settings) or Manifest(), open_install(settings)
    with drafter_to_fetch(settings, options, options.applied_to(manifest), config, install) as drafter:
        if drafter is None:
            return Plan(0, [], options.keep_free)
        return plan_extra(Drives.wanted(settings, manifest), drafter.extra(install), options.keep_free)


def add_drafter(settings: Settings, options: SetupOptions) -> Install:
    with locked_install(settings, locks.DOWNLOAD) as install:
        require_wanted_release(settings, options, install.manifest, install.config)
        install.drafter.tidy()
        wish = options.applied_to(install.manifest)
        with drafter_to_fetch(settings, options, wish, install.config, install) as drafter:
            if drafter:
                plan = plan_extra(install.drives, drafter.extra(install), options.keep_free)
                say("\n".join(plan.lines()))
                plan.require_fit("the drafter")
                drafter.run(install, options.keep_free)
        return install


@contextlib.contextmanager
def drafter_to_fetch(
    settings: Settings, options: SetupOptions, wish: Manifest, config: ModelConfig, install: Install | None
) -> Iterator[DrafterDownload | None]:
    """One that was begun, or found damaged, is finished without being asked for again."""
    is_begun = install is not None and install.drafter.is_unfinished and options.layers is None
    if is_begun or (options.drafter and not (install and install.drafter.open())):
        with contextlib.closing(DrafterDownload(settings, wish, config)) as drafter:
            yield drafter
    else:
        yield None
