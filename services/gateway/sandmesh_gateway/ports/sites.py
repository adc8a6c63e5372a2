"""The domains under which a guest's pages are served."""

from typing import NamedTuple

from sandmesh_common.e2b_hosts import E2bSite
from sandmesh_common.previews import PreviewSite
from sandmesh_common.settings.gateway import GatewaySettings


class Sites(NamedTuple):
    previews: PreviewSite
    e2b: E2bSite | None

    @classmethod
    def of(cls, settings: GatewaySettings) -> "Sites":
        return cls(settings.preview_site, settings.e2b_site)

    @property
    def host_patterns(self) -> list[str]:
        return [self.previews.host_pattern, *([self.e2b.port_pattern] if self.e2b else [])]
