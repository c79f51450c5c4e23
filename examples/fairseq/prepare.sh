#!/bin/sh
# Usage: prepare.sh FOLDER
# Writes the corpus to FOLDER/text, and fairseq's binary form of it to FOLDER/data.
set -eu
folder=${1:?usage: prepare.sh FOLDER}

python "$(dirname "$0")/make_corpus.py" "$folder/text"
fairseq-preprocess --source-lang de --target-lang en --destdir "$folder/data" \
  --trainpref "$folder/text/train" --validpref "$folder/text/valid" --testpref "$folder/text/test"
