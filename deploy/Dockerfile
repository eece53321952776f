# From the repository's root: docker build --file deploy/Dockerfile --tag dovetail .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --release --bin dovetail && cp target/release/dovetail /dovetail

FROM debian:bookworm-slim
# Debian keeps only the newest build of a package, so a pinned version would soon be gone.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /var/lib/dovetail
COPY --from=build /dovetail /usr/local/bin/dovetail
USER 10001:10001
WORKDIR /var/lib/dovetail
VOLUME /var/lib/dovetail
# A server refuses this address unless DOVETAIL_ADMIN_TOKEN is set.
ENV DOVETAIL_DATA=/var/lib/dovetail/data DOVETAIL_LISTEN=0.0.0.0:7878
EXPOSE 7878
ENTRYPOINT ["dovetail"]
CMD ["serve"]
