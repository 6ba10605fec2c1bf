#!/usr/bin/env bash
# Installs a wheel, an sdist and a git URL of the last commit, each into a new environment outside the
# checkout, and runs the self-check there. That is three compiles, unless ccache is on the PATH.
# Usage: check_packaging.sh [the torch requirement]
set -euo pipefail
torch=${1:-torch>=2.11}
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
commit=$(git -C "$repository" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
# pip unpacks each source into a folder of its own, which these let ccache see past.
export TMPDIR=$work CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1

new_environment() {
  python3 -m venv --clear env
  env/bin/pip install --quiet --no-compile "$torch" numpy
}

check() {
  echo "Installing $1"
  env/bin/pip install --quiet --no-cache-dir "$1"
  env/bin/python -m torch_mmops
  ls env/lib/python*/site-packages/torch_mmops/py.typed
}

git clone --quiet --no-checkout "$repository" source
git -C source checkout --quiet "$commit"
new_environment
env/bin/pip install --quiet build ninja 'setuptools>=77'
env/bin/python -m build --no-isolation --sdist --outdir dist source > build.log
env/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source

for package in dist/*.whl dist/*.tar.gz "git+file://$repository@$commit"; do
  new_environment
  check "$package"
done
echo "The wheel, the sdist and the git URL all install and run."
