#!/bin/sh
# Unpacks an Arm Python with torch into the folder $1, using the pip of the Python $2.
# It needs Debian or Ubuntu, but not root, and installs nothing outside that folder.
set -eu
root=$(realpath -m "$1")
mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
touch "$root/apt/status"

apt() {
  apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::Cache="$root/apt" \
    -oDir::State::Lists="$root/apt/lists" -oDir::State::status="$root/apt/status" "$@"
}
apt update
apt install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done

# torch 2.10 is the oldest that is supported, and its Arm wheel brings no CUDA libraries.
version=$(readlink "$root/usr/bin/python3" | sed s/python//)
"$2" -m pip install -q --target "$root/site" --python-version "$version" --only-binary :all: \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
  torch==2.10.0 numpy filelock fsspec jinja2 markupsafe 'mpmath<1.4' networkx sympy \
  typing_extensions pytest iniconfig packaging pluggy pygments expecttest
touch "$root/ready"
