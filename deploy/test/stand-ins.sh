#!/usr/bin/env bash
# Builds stand-ins for the public images, for a host that can pull none, and prints the variables
# that select them. Needs root, debootstrap, micromamba, and this host's Rust toolchain.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

have() { docker image inspect "quantd-stand-in:$1" >/dev/null 2>&1; }
# Usage: import NAME [DOCKERFILE-INSTRUCTION...]
import() {
    local name=$1 changes=()
    for instruction in "${@:2}"; do changes+=(--change "$instruction"); done
    tar -C "$work/$name" -c . | docker import "${changes[@]}" - "quantd-stand-in:$name"
}
# Usage: debian NAME [PACKAGE...]
debian() {
    local root=$work/$1
    [ -d "$work/minimal" ] || debootstrap --variant=minbase bookworm "$work/minimal"
    cp -a "$work/minimal" "$root"
    if [ $# -gt 1 ]; then
        printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
        DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get install -qq -y --no-install-recommends "${@:2}"
    fi
    rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}
}

runtime() {
    debian runtime
    import runtime
}

# The build has no network, so this image brings the crates along.
rust() {
    debian rust gcc libc6-dev ca-certificates
    mkdir -p "$work/rust/opt/rust" "$work/rust/root/.cargo"
    cp -a "$(rustc --print sysroot)"/{bin,lib} "$work/rust/opt/rust"
    cp Cargo.lock "$work/rust/opt"
    cargo vendor --locked "$work/rust/opt/vendor" | sed "s|$work/rust||" >"$work/rust/root/.cargo/config.toml"
    import rust 'ENV PATH=/opt/rust/bin:/usr/sbin:/usr/bin'
}

cuda() {
    debian cuda
    python3 -m pip install --quiet --target "$work/cuda/opt" nvidia-{cuda-nvrtc,cusolver}-cu12
    (cd "$work/cuda" && printf '/%s\n' opt/nvidia/*/lib >etc/ld.so.conf.d/cuda.conf)
    import cuda
}

# One image for the three servers. `start` takes what their public images' entry points take.
servers() {
    debian servers postgresql nats-server
    micromamba create -q -y -p "$work/conda" -c conda-forge seaweedfs
    install "$work/conda/bin/weed" "$work/servers/usr/bin/weed"
    install /dev/stdin "$work/servers/start" <<'SCRIPT'
#!/bin/sh -e
[ -n "$POSTGRES_USER" ] || exec nats-server "$@"
export PGDATA=/var/lib/postgresql/data
as_postgres="setpriv --reuid postgres --regid postgres --clear-groups"
if [ ! -e $PGDATA/PG_VERSION ]; then
    chown postgres $PGDATA
    echo "$POSTGRES_PASSWORD" >/tmp/password
    $as_postgres initdb -E UTF8 -U "$POSTGRES_USER" --pwfile /tmp/password
    echo "host all all all scram-sha-256" >>$PGDATA/pg_hba.conf
    echo "CREATE DATABASE $POSTGRES_USER" | $as_postgres postgres --single postgres
fi
exec $as_postgres postgres -h '*' -k /tmp
SCRIPT
    import servers 'ENTRYPOINT ["/start"]' 'ENV PATH=/usr/lib/postgresql/15/bin:/usr/sbin:/usr/bin'
}

# Only the one with the crates can go out of date.
[ "$(docker run --rm --pull never quantd-stand-in:rust cat /opt/Cargo.lock 2>/dev/null)" = "$(cat Cargo.lock)" ] || rust >&2
for image in runtime cuda servers; do have $image || $image >&2; done
echo RUNTIME_IMAGE=quantd-stand-in:runtime RUST_IMAGE=quantd-stand-in:rust CUDA_IMAGE=quantd-stand-in:cuda \
    {POSTGRES,NATS,SEAWEEDFS}_IMAGE=quantd-stand-in:servers
