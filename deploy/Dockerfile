# docker build -f deploy/Dockerfile -t outrider .
# Checked statically; it has not been built.
ARG CUDA13_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA12_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu24.04

FROM ${CUDA12_IMAGE} AS cuda12

FROM ${CUDA13_IMAGE} AS build
COPY --from=cuda12 /usr/local/cuda/ /opt/cuda12/
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    deploy/release --cuda13 /usr/local/cuda --cuda12 /opt/cuda12 --output /packages

# The modules hold CUDA's runtime, and NVIDIA's container toolkit mounts the driver, so this needs no CUDA image.
FROM ubuntu:24.04
# The distribution's packages are wanted at their newest, for their security updates.
# hadolint ignore=DL3008
RUN --mount=from=build,source=/packages,target=/packages \
    apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl /packages/outrider_*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /cache
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HF_HOME=/cache/huggingface \
    CUDA_CACHE_PATH=/cache/cuda \
    LLAMA_ARG_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8080
HEALTHCHECK --start-period=30m --interval=15s \
    CMD ["sh", "-c", "curl --fail --silent http://127.0.0.1:${LLAMA_ARG_PORT:-8080}/health"]
ENTRYPOINT ["outrider"]
