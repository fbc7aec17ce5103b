#!/usr/bin/env bash
# Installs quantd as its users do, from the package and from git, and runs it away from the checkout.
# Git gives the last commit, without any uncommitted change.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}
work=$(mktemp -d)
trap 'kill ${server:-} 2>/dev/null || true; rm -rf "$work"' EXIT
cd "$work"

cargo package --quiet --locked --no-verify --allow-dirty --manifest-path "$checkout/Cargo.toml"
mkdir source && tar -xzf "$CARGO_TARGET_DIR"/package/quantd-*.crate -C source --strip-components 1
cargo install --quiet --locked --debug --root packaged --path source
cargo install --quiet --locked --debug --root cloned --git "file://$checkout" quantd
rm -rf source

header='{"w":{"dtype":"F32","shape":[16,64],"data_offsets":[0,4096]}}'
{ printf "\\x$(printf %x ${#header})\\0\\0\\0\\0\\0\\0\\0%s" "$header"; seq 2000 | tr -d '\n' | cut -c-4096 | tr -d '\n'; } >model.safetensors
for root in packaged cloned; do
    $root/bin/quantd quantize model.safetensors -o $root/here.safetensors >/dev/null
    $root/bin/quantd serve --listen 127.0.0.1:0 --data-dir $root/data 2>$root/log &
    server=$!
    until url=$(grep -o 'http://[0-9.:]*' $root/log); do kill -0 $server && sleep 0.1; done
    curl -fsS --noproxy '*' -o /dev/null "$url/web/page.js" -o /dev/null "$url/docs/"
    $root/bin/quantd quantize model.safetensors -o $root/there.safetensors --server "$url" >/dev/null
    cmp $root/here.safetensors $root/there.safetensors
    kill $server
    echo "ok: $root"
done
