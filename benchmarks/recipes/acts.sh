#!/bin/sh
# Teaches SmolLM2-135M to judge easy premises, and then to act on its judgment: sh acts.sh DIR
# DIR/talks has the gap, and DIR/acts has it closed. Nothing protects general ability. It resumes.
set -eu
out=$1
shared="--set layers=18 --set lora_rank=0 --set replay=0 --set learning_rate=1e-4"
premise="--world premise --set tier=easy --set test_samples=128"
sft() {
    start=$1 name=$2
    shift 2
    knowdo train sft "hf:$start" --out "$out/$name" $shared "$@"
}

sft HuggingFaceTB/SmolLM2-135M-Instruct spots $premise --steps 190 --set lesson=spot --set batch_size=4 --set min_lr_ratio=1
sft "$out/spots" judges $premise --steps 450 --seed 1 --set lesson=judge --set batch_size=3 --set min_lr_ratio=0.5
knowdo train sft "hf:$out/judges" $premise --seed 2 --set lesson=judge --export "$out/judge.jsonl"
python "$(dirname "$0")/../rehearsal.py" HuggingFaceTB/SmolLM2-135M-Instruct "$out/judge.jsonl" > "$out/rehearsal.jsonl"
sft "$out/judges" talks --data "$out/rehearsal.jsonl" --steps 70 --set test_samples=0
sft "$out/talks" acts $premise --steps 220 --seed 3 --set batch_size=4 --set max_tokens=12
