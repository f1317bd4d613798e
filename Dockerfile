ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

# Empty by default, so the bundled RocksDB is compiled. To link conda-forge's rocksdb=11.8.1 instead,
# pass `--build-context rocksdb=PREFIX`, as `make image` does.
FROM scratch AS rocksdb
COPY LICENSE /

# Cargo refuses a manifest whose tests or benches are missing, and the dependency layer has none.
FROM ${BUILD_IMAGE} AS manifest
COPY Cargo.toml Cargo.lock /manifest/
RUN awk '/^\[/ { skip = /^\[\[(test|bench|example)\]\]/ } !skip && NF' /manifest/Cargo.toml > /tmp/Cargo.toml \
    && mv /tmp/Cargo.toml /manifest/

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libclang-dev make \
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

# Dependencies get a layer of their own, so a source change compiles only this crate.
COPY --from=manifest /manifest/ ./
RUN mkdir src \
    && echo 'fn main() {}' | tee build.rs > src/main.rs \
    && touch src/lib.rs \
    && cargo build --release --locked

COPY . .
# COPY keeps modification times, which can be older than the placeholders built above.
RUN touch build.rs src/lib.rs src/main.rs && cargo build --release --locked --bin tabletd

FROM ${RUNTIME_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 tabletd \
    && useradd --uid 10001 --gid tabletd --home-dir /data --no-create-home --shell /usr/sbin/nologin tabletd \
    && install -d -o tabletd -g tabletd /data
COPY --from=build /usr/local/lib/tabletd/ /usr/local/lib/tabletd/
COPY --from=build /src/target/release/tabletd /usr/local/bin/tabletd

# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 9120 9121
HEALTHCHECK --interval=10s --timeout=3s --start-period=30s \
    CMD ["curl", "--fail", "--silent", "--show-error", "--noproxy", "*", "http://127.0.0.1:9121/healthz"]
ENTRYPOINT ["tabletd"]
CMD ["dev", "--dir", "/data", "--listen", "0.0.0.0:9120", "--http-listen", "0.0.0.0:9121", "--insecure"]
