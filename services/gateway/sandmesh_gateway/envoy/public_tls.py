"""TLS on the public listeners.

Envoy never reads the operator's folder. It watches a copy, which is replaced only by a whole,
matching pair, and which it can read whoever owns the original.
"""

import asyncio
import json
from pathlib import Path
from typing import NoReturn

import structlog

from sandmesh_common import tls_folder
from sandmesh_common.certificates import chain_pem, key_pem
from sandmesh_common.files import write_atomically
from sandmesh_common.tls_folder import Material, TlsFolder
from sandmesh_gateway import limits
from sandmesh_gateway.envoy.parts import EXTENSIONS, Config

log = structlog.get_logger()

_TLS = f"{EXTENSIONS}.transport_sockets.tls.v3"


class PublicTls:
    """Copies a folder's certificate and key to a secret file that Envoy watches."""

    def __init__(self, source: Path, setting: str, envoy_folder: Path) -> None:
        """The key goes in `envoy_folder`, which only Envoy and this service may enter."""
        self._source = TlsFolder(source, setting, with_roots=False)
        self._name = setting.lower()
        self._path = envoy_folder / "tls" / f"{self._name}.json"
        self._path.parent.mkdir(exist_ok=True)
        # Watching a folder takes the right to list it.
        self._path.parent.chmod(0o755)
        self._publish(self._source.current)

    def filter_chain(self) -> Config:
        """The fields that make a filter chain speak TLS."""
        source = {"path_config_source": {"path": str(self._path)}}
        context = {
            "@type": f"{_TLS}.DownstreamTlsContext",
            "common_tls_context": {
                "tls_params": {"tls_minimum_protocol_version": "TLSv1_2"},
                "alpn_protocols": ["h2", "http/1.1"],
                "tls_certificate_sds_secret_configs": [{"name": self._name, "sds_config": source}],
            },
        }
        return {
            "transport_socket": {"name": "tls", "typed_config": context},
            "transport_socket_connect_timeout": f"{limits.REQUEST_SECONDS}s",
        }

    def serve_by_name(self, listener: Config, domain: str) -> None:
        """Serves this certificate to clients that ask for a name in `domain`, and to no others."""
        inspector = {"@type": f"{EXTENSIONS}.filters.listener.tls_inspector.v3.TlsInspector"}
        listener["listener_filters"] = [{"name": "tls_inspector", "typed_config": inspector}]
        listener["continue_on_listener_filters_timeout"] = True
        match = {"filter_chain_match": {"server_names": [f"*.{domain}"]}}
        chains = listener["filter_chains"]
        chains.append(chains[0] | match | self.filter_chain())

    async def watch(self) -> NoReturn:
        """Polls the operator's folder, and publishes each new certificate."""
        while True:
            await asyncio.sleep(tls_folder.LOOK_SECONDS)
            try:
                if (material := self._source.current) is not self._published:
                    self._publish(material)
            except OSError as error:
                log.error("cannot give Envoy the new certificate", error=str(error))

    def _publish(self, material: Material) -> None:
        secret = {
            "@type": f"{_TLS}.Secret",
            "name": self._name,
            "tls_certificate": {
                "certificate_chain": {"inline_string": chain_pem(material.chain).decode()},
                "private_key": {"inline_string": key_pem(material.key).decode()},
            },
        }
        content = json.dumps({"resources": [secret]}).encode()
        write_atomically(self._path, content, mode=0o644, durable=False)
        self._published = material
