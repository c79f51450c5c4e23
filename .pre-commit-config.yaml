# The same checks as CI, from the same environment, so that the two never disagree.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and clang-format
        entry: make lint
        language: system
        pass_filenames: false
        files: \.(py|toml|cu|cuh|cpp|h)$
