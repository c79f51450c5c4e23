#!/bin/sh
# Usage: train.sh FOLDER [OPTIONS OF fairseq-train]
# Trains on FOLDER/data, and resumes from FOLDER/checkpoints if there is one. Later options win.
set -eu
folder=${1:?usage: train.sh FOLDER [OPTIONS OF fairseq-train]}
shift

# fairseq's checkpoints hold Python objects, which torch loads only on request. Trust only your own.
export TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1
exec fairseq-train "$folder/data" --save-dir "$folder/checkpoints" --no-epoch-checkpoints \
  --arch transformer_iwslt_de_en --share-decoder-input-output-embed --dropout 0.1 \
  --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
  --optimizer adam --adam-betas '(0.9, 0.98)' --weight-decay 0.0001 --clip-norm 1.0 \
  --lr 1e-4 --lr-scheduler inverse_sqrt --warmup-updates 4 \
  --max-tokens 64 --max-update 20 --num-workers 0 --log-format json --log-interval 1 "$@"
