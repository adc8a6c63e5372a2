"""Runs the gateway service."""

from sandmesh_common.imports import quick_imports

with quick_imports():
    from sandmesh_common.service_main import run_service
    from sandmesh_common.settings.services import GatewayServiceSettings
    from sandmesh_gateway.service import main

run_service("gateway", GatewayServiceSettings, main)
