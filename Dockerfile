# docker build -t gpupca .                    CUDA 12; runs on the CPU when no GPU is passed
# docker build -t gpupca:cpu --target cpu .   small, with no CUDA

FROM python:3.12-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY pyproject.toml README.md /src/
COPY gpupca /src/gpupca
RUN python -m venv /opt/gpupca && /opt/gpupca/bin/pip install "/src[io]"

FROM build AS build-cuda
# The toolkit comes as wheels, and the NVIDIA Container Toolkit brings the host's driver.
ARG CUDA=12
RUN /opt/gpupca/bin/pip install "/src[cuda${CUDA}]"

FROM python:3.12-slim AS base
RUN useradd --uid 1000 --create-home gpupca && install -d -o gpupca /data && install -d -m 1777 /tmp/cupy
# Caches go in /tmp, so that `docker run --user` works with any id.
ENV PATH=/opt/gpupca/bin:$PATH CUPY_CACHE_DIR=/tmp/cupy MPLCONFIGDIR=/tmp/matplotlib
USER 1000
WORKDIR /data
ENTRYPOINT ["gpupca"]
CMD ["--help"]

FROM base AS cpu
COPY --from=build /opt/gpupca /opt/gpupca

FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/gpupca /opt/gpupca
