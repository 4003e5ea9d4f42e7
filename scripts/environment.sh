# Sourced by the other scripts, which set $root to the checkout first.

is_recent() {
    "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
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

# Put .venv on the PATH, with the project and the extras $1 installed. Nothing is ever deleted.
use_environment() {
    venv=$root/.venv
    if ! is_recent "$venv/bin/python" || [ ! -e "$venv/bin/pip" ]; then
        python=$(find_python)
        echo "Making $venv" >&2
        "$python" -m venv "$venv"
        if ! is_recent "$venv/bin/python"; then
            echo "$venv has no working Python 3.11 or later. Remove it and try again." >&2
            return 1
        fi
    fi
    # An editable install is tied to the checkout's path, so that is part of the stamp.
    stamp=$venv/installed-$1
    wanted=$(printf '%s\n' "$root" && "$venv/bin/python" -V && cat "$root/pyproject.toml")
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing the project with [$1]" >&2
        (cd "$root" && "$venv/bin/python" -m pip install -q --disable-pip-version-check -e ".[$1]")
        printf '%s\n' "$wanted" >"$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}
