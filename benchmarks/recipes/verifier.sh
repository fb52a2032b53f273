#!/bin/sh
# Trains SmolLM2-135M to judge the steps of counting stories, as DIR/verifier: sh verifier.sh DIR
set -eu
mkdir -p "$1"
python "$(dirname "$0")/../slips.py" "$1/slips.jsonl"
knowdo train verifier hf:HuggingFaceTB/SmolLM2-135M-Instruct --data "$1/slips.jsonl" --steps 420 --out "$1/verifier" \
    --set layers=18 --set replay=0 --set learning_rate=2e-4 --set writing=0.5 --set min_lr_ratio=0.05 --set test_samples=48
