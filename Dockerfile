ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# Empty by default, so the bundled RocksDB is compiled. To link conda-forge's rocksdb=11.8.1 instead,
# pass `--build-context rocksdb=PREFIX`, as `make image` does.
FROM scratch AS rocksdb
COPY LICENSE /

# Cargo refuses a manifest whose tests or benches are missing, and the dependency layer has none.
FROM ${BUILD_IMAGE} AS manifest
COPY Cargo.toml Cargo.lock /manifest/
COPY crates/client/Cargo.toml /manifest/crates/client/
COPY crates/core/Cargo.toml /manifest/crates/core/
COPY crates/format/Cargo.toml /manifest/crates/format/
COPY tests/harness/Cargo.toml /manifest/tests/harness/
COPY patches /manifest/patches
RUN awk '/^\[/ { skip = /^\[\[(test|bench|example)\]\]/ } !skip && NF' /manifest/Cargo.toml > /tmp/Cargo.toml \
    && mv /tmp/Cargo.toml /manifest/

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libclang-dev libssl-dev make pkg-config \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src

# Only the libraries that RocksDB loads are kept, at the path they will have in the final image.
COPY --from=rocksdb / /opt/rocksdb/
RUN mkdir -p /usr/local/lib/tabletd .cargo \
    && if [ -e /opt/rocksdb/lib/librocksdb.so ]; then \
        cd /usr/local/lib/tabletd \
        && cp -P /opt/rocksdb/lib/librocksdb.so* . \
        && ldd /opt/rocksdb/lib/librocksdb.so | awk '$3 ~ "^/opt/rocksdb/" { print $3 }' | xargs cp -L -t . \
        && strip --strip-unneeded ./* \
        && printf '[env]\nROCKSDB_LIB_DIR = "%s"\n' "$PWD" > /src/.cargo/config.toml; \
    fi

# Dependencies get a layer of their own, so a source change compiles only the workspace.
COPY --from=manifest /manifest/ ./
RUN for crate in . crates/* tests/harness; do mkdir "$crate/src" && touch "$crate/src/lib.rs"; done \
    && echo 'fn main() {}' | tee build.rs crates/client/build.rs > src/main.rs \
    && cargo build --release --locked

COPY build.rs README.md ./
COPY proto proto
COPY crates crates
COPY src src
# COPY keeps modification times, which can be older than the placeholders built above.
RUN touch build.rs crates/client/build.rs crates/*/src/lib.rs src/lib.rs src/main.rs \
    && cargo build --release --locked --bin tabletd \
    && strip -o /tabletd target/release/tabletd

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title=tabletd \
    org.opencontainers.image.description="A tablet server for primary-key tables with a changelog" \
    org.opencontainers.image.licenses=Apache-2.0
# A new named volume takes the owner of its mount point, so /remote is made for clusters that share a folder.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 tabletd \
    && useradd --uid 10001 --gid tabletd --home-dir /data --no-create-home --shell /usr/sbin/nologin tabletd \
    && install -d -o tabletd -g tabletd /data /remote
COPY deploy/image/dev.toml /etc/tabletd/dev.toml
COPY --from=build /usr/local/lib/tabletd/ /usr/local/lib/tabletd/
COPY --from=build /tabletd /usr/local/bin/tabletd

# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /data
VOLUME /data
# gRPC, HTTP and Fluss: a server's or dev's, then a coordinator's.
EXPOSE 9120 9121 9123 9130 9131 9133
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s \
    CMD tabletd probe 127.0.0.1:9121 2>/dev/null || tabletd probe 127.0.0.1:9131
ENTRYPOINT ["tabletd"]
CMD ["dev", "--config", "/etc/tabletd/dev.toml", "--create-admin"]
