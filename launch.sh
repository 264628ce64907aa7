#!/usr/bin/env bash
# ./launch.sh ARGS...              python -m mpt_sweep ARGS...
# ./launch.sh paper [OVERRIDES]    prepare the data, then submit the paper's grid to SLURM
# ./launch.sh test [PYTEST ARGS]   the tests; without arguments, the linters too
# Uses the active environment if it has the package, and otherwise makes .venv with $PYTHON.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

die() { echo "launch.sh: $*" >&2; exit 2; }
supported() { "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null; }
# -I, so that a checkout in the working directory does not pass for an installation.
has() { "$python" -I -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@" 2>/dev/null; }

make_venv() {
    local candidate candidates=(python3 python3.12 python3.11 python3.13)
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        supported "$candidate" || continue
        "$candidate" -m venv --clear "$root/.venv" || die "$candidate could not create .venv"
        return
    done
    die "mpt-sweep needs Python 3.11, 3.12 or 3.13, but ${candidates[0]} is" \
        "$("${candidates[0]}" -V 2>&1 || true). Name another: PYTHON=python3.12 ./launch.sh ..."
}

extra=
[[ ${1:-} != test ]] || extra='[test]'

python=${VIRTUAL_ENV:-${CONDA_PREFIX:-$root/.venv}}/bin/python
if [[ $python -ef $root/.venv/bin/python && ${python%/bin/python} -ef $root/.venv ]] || ! has mpt_sweep; then
    python=$root/.venv/bin/python
    # The stamp is written last, so an interrupted or outdated installation is redone.
    stamp=$root/.venv/installed$extra
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        has pip || make_venv
        echo "launch.sh: installing into .venv; with PyTorch this takes a few minutes" >&2
        "$python" -m pip install --quiet --editable "$root$extra" >&2
        cp "$root/pyproject.toml" "$root/.venv/installed"
        cp "$root/pyproject.toml" "$stamp"
    fi
elif [[ -n $extra ]] && ! has pytest xdist hypothesis ruff mypy importlinter onnxscript onnxruntime tensorboard; then
    "$python" -m pip install --quiet --editable "$root$extra" >&2
fi

case ${1:-} in
test)
    shift
    cd "$root"
    if (($# == 0)); then
        "$python" -m ruff check .
        "$python" -m ruff format --check .
        "$python" -m mypy
        "${python%/*}/lint-imports"
        set -- --numprocesses 4 --dist worksteal
    fi
    exec "$python" -m pytest "$@"
    ;;
paper)
    shift
    # The sweep prepares its data before it submits anything.
    exec "$python" -m mpt_sweep -m experiment=paper hydra/launcher=slurm "$@"
    ;;
*) exec "$python" -m mpt_sweep "$@" ;;
esac
