# Two images: `control` runs the gateway, the token service, the controller and the jobs, and
# `node` runs the worker and egress. `scripts/build-images` builds both.
#
# Every stage that needs the network comes before the source, so a new commit downloads nothing.

ARG BASE=debian:trixie-slim

FROM ${BASE} AS python
ENV DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS tools
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-cache-dir "hatchling>=1.27" "uv==0.13.15"

FROM python AS runtime
ENV PATH=/opt/sandmesh/bin:$PATH
COPY --from=tools /opt/tools/bin/uv /install/
COPY pyproject.toml requirements.lock /install/
RUN cd /install \
    && ./uv venv --no-cache --python /usr/bin/python3 /opt/sandmesh \
    && ./uv --system-certs pip install --no-cache --compile-bytecode --python /opt/sandmesh \
        --requirements pyproject.toml --extra server --constraints requirements.lock \
    && rm -r /install
ENTRYPOINT ["sandmesh"]

FROM runtime AS node-runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap e2fsprogs nftables qemu-system-x86 skopeo umoci xfsprogs \
    && rm -rf /var/lib/apt/lists/*

FROM tools AS package
COPY . /source
# The empty environment gives the `sandmesh` script the interpreter that it will have.
RUN cd /source \
    && /opt/tools/bin/hatchling build --target wheel \
    && /opt/tools/bin/uv venv --python /usr/bin/python3 /opt/sandmesh \
    && /opt/tools/bin/uv pip install --offline --no-deps --compile-bytecode \
        --python /opt/sandmesh --prefix /package dist/*.whl

FROM runtime AS control
COPY --from=package /package /opt/sandmesh
USER 64070:64070

FROM node-runtime AS node
# The build context `node-files` has the guest's assets and Firecracker. They are built once and
# not on each node, so that all nodes have the same built-in templates.
COPY --from=node-files / /
COPY --from=package /package /opt/sandmesh
