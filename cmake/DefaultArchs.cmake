# The architectures of this machine's cards, in the form of TORCH_CUDA_ARCH_LIST. The newest also gets PTX,
# which the executor runs and newer cards can compile.
function(logitcheck_default_archs result nvcc)
  # CMake's own "native" fails without a card, and where the card is newer than nvcc.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "sm_[0-9]+" known "${known}")
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  set(archs "")
  foreach(card IN LISTS cards)
    string(REPLACE "." "" number ${card})
    if(status EQUAL 0 AND sm_${number} IN_LIST known)
      list(APPEND archs ${card})
    endif()
  endforeach()
  if(NOT archs)
    set(archs 8.0 9.0)
  endif()
  list(REMOVE_DUPLICATES archs)
  list(SORT archs COMPARE NATURAL)
  list(TRANSFORM archs APPEND +PTX AT -1)
  set(${result} ${archs} PARENT_SCOPE)
endfunction()
