#!/bin/sh
# Install a wheel, an sdist and a git URL in turn, outside the checkout, and use each as a newcomer would.
# Usage: tests/packages.sh [PYTHON]. The git URL gives the last commit; the other two, the working tree.
# If UV is the full path of uv, that fetches the dependencies. Each of the three is installed by pip.
set -eu
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' INT TERM
"${1:-python3}" -m venv "$work/venv"
cd "$work"
# Bytecode is written on first use, which is quicker than compiling every module of every dependency.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
bin=$work/venv/bin

pip() {
    "$bin/python" -m pip --quiet --disable-pip-version-check "$@"
}

fetch() {
    if [ -n "${UV:-}" ]; then
        "$UV" pip install --quiet --python "$bin/python" "$@"
    else
        pip install --no-compile "$@"
    fi
}

try() {
    echo "== $1"
    "$bin/ingestd" demo --seconds 1 >demo.log 2>&1 || { cat demo.log; exit 1; }
    tail -n 1 demo.log
    "$bin/ingestd" init "$1.yaml" >/dev/null
    "$bin/ingestd" check "$1.yaml" | tail -n 1 | grep 'is valid'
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
PATH=${UV:+${UV%/*}:}$PATH "$bin/python" -m build ${UV:+--installer uv} --outdir dist "$source" >build.log 2>&1 ||
    { cat build.log; exit 1; }

tar -tzf dist/*.tar.gz | cut -d/ -f2- | grep -vx PKG-INFO | sort >packed
git -C "$source" ls-files --cached --others --exclude-standard | sort >known
if comm -23 packed known | grep .; then
    echo "the sdist holds these files, which git ignores"
    exit 1
fi

# Only this one brings the dependencies, and so shows that they are all declared.
if [ -n "${UV:-}" ]; then
    fetch dist/*.whl
    pip uninstall --yes ingestd
fi
pip install --no-compile dist/*.whl
"$bin/python" -c 'from ingestd.device.choice import choose_device; choose_device("auto")' 2>/dev/null ||
    fetch "$(echo dist/*.whl)[cpu]"
try wheel
pip install --no-deps dist/*.tar.gz
try sdist
pip install --no-deps "git+file://$source"
try git
