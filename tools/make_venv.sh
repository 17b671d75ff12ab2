#!/bin/sh
# Makes ./venv hold Deltafin's dependencies and the extras named as arguments. The Makefile runs this.
set -eu

fail() {
    echo "error: $*" >&2
    exit 1
}

# Whether $1 runs, and is Python 3.11 to 3.$2.
usable() {
    "$1" -c "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, ${2:-999}))" 2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        usable "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.11 or later; name one that is, or leave PYTHON unset."
        echo "$PYTHON"
        return
    fi
    # The pinned torch has no wheel for a Python that came out after it, so such a Python is the last resort.
    for newest in 14 999; do
        for folder in "" /opt/homebrew/bin/ /usr/local/bin/; do
            for name in python3 python3.13 python3.12 python3.11 python3.14 python3.15 python; do
                if usable "$folder$name" "$newest"; then
                    echo "$folder$name"
                    return
                fi
            done
        done
    done
    fail "Deltafin needs Python 3.11 or later and none was found; install one" \
        "(on a Mac: brew install python@3.13), or name it with: make PYTHON=/path/to/python"
}

if ! usable venv/bin/python; then
    python=$(find_python)
    if [ -e venv/pyvenv.cfg ]; then
        echo "The Python in ./venv is gone or older than 3.11, so ./venv is being made again." >&2
    elif [ -n "$(ls -A venv 2>/dev/null)" ]; then
        fail "./venv is not a virtual environment; move it out of the way."
    fi
    echo "Making ./venv with $python" >&2
    "$python" -m venv --clear venv || fail "$python could not make ./venv; on Debian or Ubuntu, install python3-venv."
fi

stamp=venv/.deltafin-$(echo installed "$@" | tr ' ' -)
wanted=$(cat pyproject.toml constraints.txt | cksum)
[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || exit 0

venv/bin/python -m pip --version >/dev/null 2>&1 || venv/bin/python -m ensurepip >&2 ||
    fail "./venv has no pip; on Debian or Ubuntu, install python3-venv."
venv/bin/python - "$@" >venv/requirements.txt <<'PYTHON'
import sys, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for group in (project["dependencies"], *(project["optional-dependencies"][extra] for extra in sys.argv[1:])):
    print(*group, sep="\n")
PYTHON
# Compiling every module of torch and transformers is half of pip's time. Python compiles the few that get used,
# unless it has been told not to keep the result.
venv/bin/python -m pip install --no-compile ${PYTHONDONTWRITEBYTECODE:+--compile} \
    --constraint constraints.txt --requirement venv/requirements.txt >&2 ||
    fail "pip could not install the packages; put right what it says above and run make again."
echo "$wanted" >"$stamp"
