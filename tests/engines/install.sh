#!/usr/bin/env bash
# Installs the inference engines that the tests run, for a CPU, each in a folder of build/engines.
# It needs .venv, g++ and micromamba. An engine is installed again only if its function here has changed.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
root=$(realpath "$here/../..")
engines=$root/build/engines
python=$root/.venv/bin/python
jobs=${JOBS:-$(nproc)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv() { "$engines/uv/bin/uv" --quiet "$@"; }
packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# The makers' wheel in a new environment, with all its requirements but those that match a pattern.
environment() {
  local prefix=$engines/$1 unwanted=$3
  uv venv --clear --python "$python" "$prefix"
  uv pip install --python "$prefix" --no-deps "$1==$2"
  sed -n 's/^Requires-Dist: //p' "$(packages_of "$prefix")/$1-$2.dist-info/METADATA" |
    grep -Ev "extra ==|^($unwanted)" | uv pip install --python "$prefix" --requirement -
}

sglang() {
  environment sglang 1.0.1 'cuda-|flashinfer|humming|nvidia-cutlass|nvidia-mathdx|nvshmem|quack|sgl-|tml-|sglang-kernel|tilelang|torch_memory|torchcodec|py-spy|modelscope'
}

# Later releases need a Triton for CPUs that is not published as a package.
vllm() {
  local prefix=$engines/vllm version=0.32.0 packages
  environment vllm $version 'torchcodec|PyNv|flashinfer|apache-tvm|tilelang|nvidia-|nvtx|fastsafe|instant|quack|tokenspeed|humming'
  packages=$(packages_of "$prefix")

  # The wheel's kernels are for CUDA. Those for a CPU are only in the sdist.
  uv pip install --python "$prefix" pip setuptools-rust setuptools-scm
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$prefix/bin/python" -m pip download -q \
    --no-deps --no-binary vllm --no-build-isolation --dest "$scratch" vllm==$version
  tar -xf "$scratch"/vllm-*.tar.gz -C "$scratch" --strip-components 1 --wildcards '*/csrc'
  cd "$scratch/csrc/cpu"
  # Each size of head is compiled anew.
  sed -i 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [32, 64, 128]/; s/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' \
    generate_cpu_attn_dispatch.py
  "$python" generate_cpu_attn_dispatch.py
  # These operators need oneDNN. Without them vLLM multiplies with torch.
  sed -i '/^  \/\/ Quantization$/{n;s/^#if .*\\$/#if 0 \&\& \\/}' torch_bindings.cpp
  local flags=(
    -O1 -w -std=gnu++20 -fPIC -fopenmp -mavx2 -mf16c -I.. -I"$packages/torch/include"
    -I"$packages/torch/include/torch/csrc/api/include"
    -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C
  )
  echo '#include <torch/all.h>' > precompiled.h
  g++ "${flags[@]}" precompiled.h
  printf '%s.cpp\n' cpu_attn sgl-kernels/fla torch_bindings cpu_fused_moe activation layernorm pos_encoding cpu_isa utils \
    spec_decode_utils mamba_cpu sampling_kernels mla_decode dynamic_4bit_int_moe_cpu |
    xargs -P "$jobs" -n 1 g++ "${flags[@]}" -include precompiled.h -c
  g++ -shared -fopenmp ./*.o -L"$packages/torch/lib" -Wl,-rpath,'$ORIGIN/../torch/lib' -ltorch -ltorch_cpu -lc10 -o kernels.so
  for name in _C _C_AVX2 _C_AVX512; do
    install kernels.so "$packages/vllm/$name.abi3.so"
  done

  # This function's caller no longer passes a block size, so the first request would end the server.
  sed -i '/^def _compute_slot_mapping_kernel_impl/,/^    )$/{
    /^    block_size: int,$/d; /BLOCKS_PER_KV_BLOCK/d; s/^        block_size,$/        KV_CACHE_BLOCK_SIZE,/
  }' "$packages/vllm/utils/cpu_triton_utils.py"
}

# Apart, since each brings its own libggml.
for engine in llama.cpp=9222 ollama=0.24.0; do
  prefix=$engines/${engine%=*}
  [ -d "$prefix/bin" ] || micromamba create -y -q -p "$prefix" -c conda-forge "$engine=cpu*"
done

# uv unpacks the two copies of torch several times as fast as pip.
[ -d "$engines/uv" ] || "$python" -m pip install -q --target "$engines/uv" uv
for engine in vllm sglang; do
  recipe=$(declare -f environment $engine | sha256sum)
  if [ "$(cat "$engines/$engine/recipe" 2>/dev/null)" != "$recipe" ]; then
    ($engine)
    echo "$recipe" > "$engines/$engine/recipe"
  fi
done
cp "$here/sgl_kernel.py" "$(packages_of "$engines/sglang")"
