# Sourced by the other scripts, which set $root to the checkout first.

is_recent() {
    "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

# Prints such as 3.11, or 3.14t for a free-threaded build. Prints nothing for what does not run.
kind_of() {
    "$1" -c 'import sys; print("%d.%d%s" % (*sys.version_info[:2], sys.abiflags))' 2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        set -- "$PYTHON"
    else
        set -- python3 python
        for directory in $(printf %s "$PATH" | tr ': ' '\n?'); do
            set -- "$@" "$directory"/python3 "$directory"/python3.[1-9][0-9]
        done
    fi
    for candidate; do
        if is_recent "$candidate"; then
            printf '%s\n' "$candidate"
            return
        fi
    done
    echo "Found no Python 3.11 or later with its venv module (python3-venv on Debian)." >&2
    echo "Install one, or name it: PYTHON=/path/to/python $0" >&2
    return 1
}

# Prints the path of Python $1, such as 3.14t: one on the PATH, or else one that micromamba installs.
provide_python() {
    prefix=$root/.venv-pythons/$1
    for candidate in "python$1" python3 "$prefix/bin/python"; do
        if [ "$(kind_of "$candidate")" = "$1" ] && is_recent "$candidate"; then
            command -v "$candidate"
            return
        fi
    done
    if ! command -v micromamba >/dev/null; then
        echo "Found no python$1 with its venv module on the PATH, and no micromamba to install it." >&2
        echo "Install either one, and run $0 again." >&2
        return 1
    fi
    case $1 in
    *t) package=python-freethreading=${1%t} ;;
    *) package=python=$1 ;;
    esac
    echo "Installing $package in $prefix" >&2
    micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$package" >&2 &&
        echo "$prefix/bin/python"
}

# Put an environment on the PATH, with the project and the extras $1 installed. It is .venv or $VENV,
# counted from the checkout, and pip obeys the file $CONSTRAINTS if set. Nothing is ever deleted.
use_environment() {
    venv=${VENV:-.venv}
    case $venv in /*) ;; *) venv=$root/$venv ;; esac
    if ! is_recent "$venv/bin/python" || [ ! -e "$venv/bin/pip" ]; then
        python=$(find_python)
        echo "Making $venv" >&2
        "$python" -m venv "$venv"
        if ! is_recent "$venv/bin/python"; then
            echo "$venv has no working Python 3.11 or later. Remove it and try again." >&2
            return 1
        fi
    fi
    if [ -n "${PYTHON:-}" ] && [ "$(kind_of "$PYTHON")" != "$(kind_of "$venv/bin/python")" ]; then
        echo "$venv has Python $(kind_of "$venv/bin/python"), which PYTHON=$PYTHON is not." >&2
        echo "Remove it, or name another: VENV=.venv-other $0" >&2
        return 1
    fi
    # An editable install is tied to the checkout's path, so that is part of the stamp.
    stamp=$venv/installed-$1
    wanted=$(
        printf '%s\n' "$root" && "$venv/bin/python" -V &&
            cat "$root/pyproject.toml" "$root/device_thread/_gate.c" ${CONSTRAINTS:+"$CONSTRAINTS"}
    )
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing the project with [$1]" >&2
        "$venv/bin/python" -m pip install -q --disable-pip-version-check \
            ${CONSTRAINTS:+-c "$CONSTRAINTS"} -e "${root}[$1]"
        printf '%s\n' "$wanted" >"$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}

# Put .venv-openmpi, which has Open MPI and no MPICH, on the PATH. Tests find a Python for each
# of the two in $TEST_MPICH_PYTHON and $TEST_OPENMPI_PYTHON.
use_both_mpis() {
    (use_environment dev,examples)
    TEST_MPICH_PYTHON=$(cd "$root" && cd "${VENV:-.venv}" && pwd)/bin/python
    VENV=${VENV:-.venv}-openmpi
    use_environment dev-openmpi
    export TEST_MPICH_PYTHON TEST_OPENMPI_PYTHON="$venv/bin/python"
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_btl=self,sm # its TCP transport would listen on every interface
    python -m compileall -q "$root/parallel_device" "$root/device_thread"
}
