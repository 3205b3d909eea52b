set(LOGITCHECK_KERNELS_DIR ${CMAKE_CURRENT_SOURCE_DIR} CACHE INTERNAL "")

# A function, because the tests build the library once more with sanitizers. ARGN are further flags.
function(logitcheck_add_cpu_kernels name)
  set(sources common/backend.cpp cpu/backend.cpp cpu/candidates.cpp cpu/columnwise.cpp cpu/isa.cpp
      cpu/difference.cpp cpu/lists.cpp cpu/losses.cpp cpu/merge.cpp cpu/quantized.cpp cpu/scan.cpp)
  set(simd_sources cpu/loss_simd.cpp cpu/simd.cpp)
  list(TRANSFORM sources PREPEND ${LOGITCHECK_KERNELS_DIR}/)
  list(TRANSFORM simd_sources PREPEND ${LOGITCHECK_KERNELS_DIR}/)
  # Fused multiply-adds are written out, so that rounding does not depend on the compiler's mood.
  set(flags -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off ${ARGN})

  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${LOGITCHECK_KERNELS_DIR}>)
  target_compile_features(${name} PUBLIC cxx_std_17)
  target_compile_options(${name} PRIVATE ${flags})

  set(isas Portable)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas Avx2 Avx512)
  endif()
  set(Avx2_flags -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 header.
  set(Avx512_flags ${Avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -Wno-uninitialized
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  foreach(isa IN LISTS isas)
    string(TOUPPER ${isa} upper)
    add_library(${name}_${isa} OBJECT ${simd_sources})
    target_include_directories(${name}_${isa} PRIVATE ${LOGITCHECK_KERNELS_DIR})
    target_compile_definitions(${name}_${isa} PRIVATE LOGITCHECK_ISA_${upper} LOGITCHECK_SIMD_TABLE=k${isa}Simd
      LOGITCHECK_LOSS_TABLE=k${isa}LossSimd)
    target_compile_options(${name}_${isa} PRIVATE ${flags} ${${isa}_flags})
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${name}_${isa}>)
  endforeach()
endfunction()

logitcheck_add_cpu_kernels(logitcheck_cpu)

if(LOGITCHECK_WITH_CUDA)
  # Users of this library also link a runtime: CUDA::cudart_static, or the tests' executor.
  add_library(logitcheck_cuda STATIC cuda/columnwise.cu cuda/difference.cu cuda/filter.cu cuda/lists.cu
    cuda/losses.cu cuda/merge.cu cuda/scan.cu cuda/scan_pair.cu)
  target_link_libraries(logitcheck_cuda PUBLIC logitcheck_cpu)
  # Uncompressed, so that the executor runs the very objects that ship.
  target_compile_options(logitcheck_cuda PRIVATE --no-compress)
endif()
