#!/usr/bin/env bash
# Builds both images, and runs a model through the single container and through the cluster.
#
# Usage: deploy/test/run.sh [--stand-ins] MODEL_FOLDER
#
# Needs Docker with Compose 2, curl and jq. COMPOSE names another command than `docker compose`.
set -euo pipefail
deploy=$(cd "$(dirname "$0")/.." && pwd)
if [ "$1" = --stand-ins ]; then
    images=$("$deploy/test/stand-ins.sh")
    export ${images?}
    shift
fi
model=$1
export QUANTD_IMAGE=quantd-test:cpu QUANTD_GPU_IMAGE=quantd-test:gpu QUANTD_PORT=18079 QUANTD_PORTS=18080-18081

compose() { ${COMPOSE:-docker compose} --env-file /dev/null -p "quantd-test-$1" -f "$deploy/$2" "${@:3}"; }
single() { compose single compose.yaml "$@"; }
cluster() { compose cluster compose.cluster.yaml "$@"; }
call() { curl -sS --noproxy '*' --fail-with-body -H "Authorization: Bearer ${key:-}" "$@"; }
check() { [ "$2" = "$3" ] && echo "ok: $1" || { echo "FAILED: $1: '$2' is not '$3'"; exit 1; }; }
upload() { tar -C "$model" -chf - . | call -F 'file=@-;filename=model.tar' "$1/checkpoints" | jq -r .id; }
quantize() { call "$1/jobs?wait=600" -d '{"checkpoint_id": "'"$2"'", "scheme": "int4", "format": "compressed-tensors"}' | jq -r .id; }
digest() { call "$1/jobs/$2/archive" | sha256sum; }

check "the cluster has no default secret" "$(cluster config >/dev/null 2>&1 || echo refused)" refused
for name in POSTGRES NATS S3; do export "${name}_PASSWORD=q$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')"; done
trap '[ $? = 0 ] || cluster logs --tail 30; single down -v; cluster down -v' EXIT

single up -d --build --wait
check "it does not run as root" "$(single exec -T quantd id -u)" 10001
url=http://127.0.0.1:$QUANTD_PORT
job=$(quantize $url "$(upload $url)")
single up -d --force-recreate --wait
expected=$(digest $url "$job")

cluster up -d --wait api worker
key=$(cluster exec -T api quantd keys create)
one=http://127.0.0.1:18080 two=http://127.0.0.1:18081
check "a request needs a key" "$(key='' call -s $one/jobs | jq -r .code)" missing_key
check "two workers are listed" "$(call $two/workers | jq '.items | length')" 2
job=$(quantize $two "$(upload $one)")
call "$one/jobs/$job/report?format=text" | sed -n 1,16p
found=$(digest $one "$job")
check "the cluster gives the single container's bytes" "$found" "$expected"
cluster down
cluster up -d --wait api worker
check "the result outlives every container" "$(digest $two "$job")" "$expected"

cluster -f "$deploy/compose.gpu.yaml" build worker
no_gpu=$(docker run --rm --network none $QUANTD_GPU_IMAGE 2>&1 || true)
check "the GPU image does not fall back to the CPU" "${no_gpu:8:28}" "--device cuda cannot be used"
docker image ls quantd-test
