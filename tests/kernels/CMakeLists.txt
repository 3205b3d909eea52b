# One suite of cases, linked once for each kind of back end.
add_library(kernel_cases OBJECT
  columnwise_test.cpp
  difference_test.cpp
  fixture.cpp
  loss_test.cpp
  merge_test.cpp
  pair_test.cpp
  reference.cpp
  rig.cpp
  scan_test.cpp
  tensors.cpp)
target_include_directories(kernel_cases PUBLIC ${LOGITCHECK_KERNELS_DIR})
target_compile_options(kernel_cases PRIVATE -O1 -Wall)
target_link_libraries(kernel_cases PUBLIC GTest::gtest_main)

function(add_kernel_test name label rig)
  add_executable(${name} ${rig})
  target_link_libraries(${name} PRIVATE kernel_cases ${ARGN})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS ${label})
endfunction()

add_kernel_test(kernels_cpu cpu rig_cpu.cpp logitcheck_cpu)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
logitcheck_add_cpu_kernels(logitcheck_cpu_sanitized -O1 -g1 ${sanitizers})
add_kernel_test(kernels_cpu_sanitized cpu rig_cpu.cpp logitcheck_cpu_sanitized ${sanitizers})
set_property(TEST kernels_cpu_sanitized APPEND PROPERTY LABELS slow)

foreach(isa Portable Avx2 Avx512)
  if(TARGET logitcheck_cpu_${isa})
    add_test(NAME symbols_${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
      "-DOBJECTS=$<TARGET_OBJECTS:logitcheck_cpu_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_isa_symbols.cmake)
    set_tests_properties(symbols_${isa} PROPERTIES LABELS cpu)
  endif()
endforeach()

if(LOGITCHECK_WITH_CUDA)
  add_kernel_test(kernels_executor cuda rig_executor.cpp logitcheck_cuda ptx_executor)
  add_kernel_test(kernels_gpu gpu rig_gpu.cpp logitcheck_cuda CUDA::cudart_static)
  set_tests_properties(kernels_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
