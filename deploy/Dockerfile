# From the repository's root: docker build -f deploy/Dockerfile -t REGISTRY/vramshare:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package vramshare-webhook --package vramshare-agent --package vramshare-probe \
    && cargo build --profile preload --locked --package vramshare-preload \
    && install -D -t /out/bin target/release/vramshare-webhook target/release/vramshare-agent \
    && install -D -t /out/lib/vramshare target/release/vramshare-probe target/preload/libvramshare_preload.so

# glibc, because the agent loads NVIDIA's library. A shell, because `doctor --run-pod` runs this image.
FROM debian:bookworm-slim
LABEL org.opencontainers.image.title=vramshare org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /out/ /usr/local/
COPY LICENSE /usr/share/doc/vramshare/
USER 65532:65532
CMD ["/usr/local/bin/vramshare-webhook"]
