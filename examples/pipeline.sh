#!/usr/bin/env bash
# Quantizes four models to INT8, prints the comparison, and fails if any misses a limit.
#
# Needs a running quantd, curl, jq, and Python with numpy and safetensors.
# To see a miss: DQN_MAX_BYTES=1000000 examples/pipeline.sh
set -euo pipefail

server=${QUANTD_URL:-http://localhost:8080}
targets=("DQN=${DQN_MAX_BYTES:-50000000}" PPO=75000000 MAMBA-2=100000000 TFT=100000000)

models=$(mktemp -d)
trap 'rm -r "$models"' EXIT
python3 "$(dirname "$0")/make_checkpoints.py" "$models"

call() {
    local answer
    if ! answer=$(curl --silent --show-error --fail-with-body "$@"); then
        echo "$answer" >&2
        return 1
    fi
    echo "$answer"
}

ids=()
for target in "${targets[@]}"; do
    name=${target%=*}
    limits="{\"max_bytes\": ${target#*=}, \"min_reduction_percent\": 73, \"min_sqnr_db\": 35}"
    ids+=("$(call "$server/jobs" -F "name=$name" -F scheme=int8 -F "limits=$limits" \
        -F "file=@$models/$name.safetensors" | jq -r .id)")
done

rows=$(jq -n '{rows: [{job_id: $ARGS.positional[]}]}' --args "${ids[@]}")
call "$server/comparisons?wait=600&format=text" -H 'Content-Type: application/json' -d "$rows"

status=0
for id in "${ids[@]}"; do
    call "$server/jobs/$id/verdict" >/dev/null || status=1
done
exit "$status"
