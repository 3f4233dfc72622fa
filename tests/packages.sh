#!/bin/sh
# Install a wheel, an sdist and a git URL in turn, outside the checkout, and use each as a newcomer would.
# The wheel gets the lowest versions that pyproject.toml allows, on PYTHON. The other two get the newest
# versions, on NEWEST_PYTHON. The git URL gives the last commit; the other two, the working tree.
# The sdist is installed as on a machine without a compiler.
# Usage: tests/packages.sh [PYTHON [NEWEST_PYTHON]]
# uv fetches the dependencies, and is itself fetched unless UV is its full path. pip installs each of the three.
set -eu
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM
"${1:-python3}" -m venv "$work/lowest"
"${2:-${1:-python3}}" -m venv "$work/newest"
cd "$work"
# Bytecode is written on first use, which is quicker than compiling every module of every dependency.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
bin=$work/newest/bin

pip() {
    "$bin/python" -m pip --quiet --disable-pip-version-check "$@"
}

if [ -z "${UV:-}" ]; then
    pip install uv
    UV=$bin/uv
fi

# Only wheels, since a user may have no compiler.
fetch() {
    "$UV" pip install --quiet --python "$bin/python" --only-binary :all: "$@"
}

try() {
    echo "== $1, $("$bin/python" --version), $("$bin/ingestd" --version)"
    "$bin/python" -c 'from ingestd.device.choice import choose_device; choose_device("auto")' 2>/dev/null ||
        fetch "$(echo dist/*.whl)[cpu]"
    "$bin/ingestd" demo --seconds 1 >demo.log 2>&1 || { cat demo.log; exit 1; }
    tail -n 1 demo.log
    "$bin/ingestd" save --help >/dev/null
    "$bin/ingestd" init "$1.yaml" >/dev/null
    "$bin/ingestd" check "$1.yaml" | tail -n 1 | grep 'is valid'
    # This starts a process for the function, with calls that not every build of Python has.
    "$bin/ingestd" check "$source/examples/python/brightest.yaml" | tail -n 1 | grep 'is valid'
    "$bin/ingestd" unit --root "$1" >/dev/null 2>&1
    grep -q "^ExecStart=$bin/python" "$1/etc/systemd/system/ingestd@.service"
    # Data files that no command above reads, such as other kernels and the dashboard's.
    installed=$("$bin/python" -c 'import ingestd; print(ingestd.__path__[0])')
    git -C "$source" ls-tree -r --name-only HEAD ingestd kernels systemd | while read -r file; do
        [ ! -e "$source/$file" ] || [ -f "$installed/${file#ingestd/}" ] || { echo "$file is not installed"; exit 1; }
    done
    pip uninstall --yes ingestd
}

# The wheel is built from the sdist, so it also shows that the sdist is whole.
fetch build
PATH=${UV%/*}:$PATH "$bin/python" -m build --installer uv --outdir dist "$source" >build.log 2>&1 ||
    { cat build.log; exit 1; }

tar -tzf dist/*.tar.gz | cut -d/ -f2- | grep -vx PKG-INFO | sort >packed
git -C "$source" ls-files --cached --others --exclude-standard | sort >known
if comm -23 packed known | grep .; then
    echo "the sdist holds these files, which git ignores"
    exit 1
fi

# The dependencies come from the wheel's own list, which shows that they are all declared.
fetch dist/*.whl
pip uninstall --yes ingestd
CC=no-such-compiler pip install --no-deps dist/*.tar.gz
try sdist
pip install --no-deps "git+file://$source"
try git

bin=$work/lowest/bin
fetch --resolution lowest-direct --requirements "$source/pyproject.toml"
pip install --no-index dist/*.whl
try wheel
