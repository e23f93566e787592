#!/bin/sh
# Copies markdown-it's own browser build, unmodified, into static/vendor, with the licences of all
# that it bundles. Usage: update_vendor.sh [VERSION]
set -eu

vendor=$(cd "$(dirname "$0")" && pwd)/static/vendor
build=markdown-it.esm.min.mjs
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

npm install --prefix "$work" --silent --ignore-scripts --no-audit "markdown-it@${1:-latest}"
cd "$work/node_modules"
cp "markdown-it/dist/browser/$build" "$vendor"
{
  echo "markdown-it $(node -p 'require("./markdown-it/package.json").version')"
  echo "sha256 $(cd "$vendor" && sha256sum "$build")"
  for package in *; do
    [ "$package" = argparse ] && continue # Only markdown-it's command line uses it.
    printf '\n===== %s =====\n\n' "$package"
    cat "$package"/LICENSE*
  done
} > "$vendor/LICENSES.txt"
