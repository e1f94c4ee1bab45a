#!/usr/bin/env bash
# tests/server/install.sh FOLDER
# Makes an environment there with vLLM and vllm-ascend. It borrows torch and labkit from .venv.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
lab=$here/../../.venv
server=${1:?name a folder for the environment}

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
pip_install() {
    "$server/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts \
        --only-binary :all: "$@"
}

"$lab/bin/python" -m venv "$server"
echo "import site; site.addsitedir('$(packages "$lab")')" >"$(packages "$server")/borrowed.pth"
pip_install --requirement "$here/requirements.txt"
# Their own requirements would bring CUDA, torch_npu and another torch.
pip_install --no-deps vllm==0.35.0 vllm-ascend==0.35.0rc1 \
    apache-tvm-ffi compressed-tensors==0.20.1 torchvision==0.28.0 xgrammar==0.2.9
