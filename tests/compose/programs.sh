#!/bin/bash
# Runs in a jail of the container image, and uses each program that the manual promises.
set -euo pipefail
trap 'echo "FAIL: line $LINENO: $BASH_COMMAND"' ERR
cd /tmp

for python in python python3; do $python -c 'import sys; assert sys.version_info >= (3, 12)'; done
[[ $(node --version) == v22.* ]]
curl --version >/dev/null
git init --quiet repository
[[ $(jq -n 1+1) == 2 ]]

python - <<-'END'
	import warnings, matplotlib.pyplot as plot, numpy, pandas, PIL.Image
	pandas.DataFrame(numpy.eye(2) @ numpy.eye(2)).to_excel("table.xlsx", engine="openpyxl")
	warnings.simplefilter("error", UserWarning)  # A character that no font has is a warning.
	plot.title("中文 かな 한글")
	plot.savefig("plot.png")
	PIL.Image.open("plot.png").verify()
END
unzip -tq table.xlsx

# Each installer installs and runs a package, and knows the mirror of the build.
mkdir -p wheel/hello-1.dist-info package
(
	cd wheel
	echo 'def main(): print("hello")' >hello.py
	printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' >hello-1.dist-info/METADATA
	printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >hello-1.dist-info/WHEEL
	printf '[console_scripts]\nhello = hello:main\n' >hello-1.dist-info/entry_points.txt
	: >hello-1.dist-info/RECORD
	zip -qr ../hello-1-py3-none-any.whl .
)
pip install --quiet hello-1-py3-none-any.whl
[[ $(hello) == hello ]]
python -m venv venv
[[ $(venv/bin/pip config list) == *file:///mnt* ]]
[[ $(uvx --from ./hello-1-py3-none-any.whl hello) == hello ]]
[[ $(uv pip install --show-settings hello) == *file:///mnt* ]]
echo '{"name": "hello", "version": "1.0.0", "bin": "hello.js"}' >package/package.json
printf '#!/usr/bin/env node\nconsole.log("hello")\n' >package/hello.js
[[ $(npx --yes --offline ./package) == hello ]]
[[ $(npm config get registry) == http://npm.invalid/ ]]
echo "ok: the programs of the image"
