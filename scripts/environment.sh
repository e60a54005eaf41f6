# Sourced by the other scripts. `use_environment [EXTRAS]` puts .venv on the PATH, after making it
# and installing the project there if pyproject.toml has changed since.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv=$root/.venv extras=${1:-}
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  export PATH=$venv/bin:$PATH PYTHON=$venv/bin/python
  if ! cmp -s "$root/pyproject.toml" "$venv/installed-$extras"; then
    echo "installing jitalloc${extras:+[$extras]} into .venv" >&2
    pip install --quiet --disable-pip-version-check --editable "$root${extras:+[$extras]}" >&2
    cp "$root/pyproject.toml" "$venv/installed-$extras"
  fi
}
