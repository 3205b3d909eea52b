# The PTX executor: for tests only, never shipped. docs/executor.md is its manual.

add_library(ptx_executor STATIC
  decoder.cpp
  fusion.cpp
  history.cpp
  joins.cpp
  machine.cpp
  masks.cpp
  memory.cpp
  parser.cpp
  registry.cpp
  runtime.cpp
  instructions/approximations.cpp
  instructions/bits.cpp
  instructions/control.cpp
  instructions/conversions.cpp
  instructions/floats.cpp
  instructions/halves.cpp
  instructions/instruction_set.cpp
  instructions/integers.cpp
  instructions/loads_and_stores.cpp)
set_target_properties(ptx_executor PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(ptx_executor PUBLIC cxx_std_17)
target_include_directories(ptx_executor PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_include_directories(ptx_executor SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# It runs where it is built, and its speed comes from vectorized loops over lanes. Each PTX instruction
# rounds once, so the host must not fuse them.
target_compile_options(ptx_executor PRIVATE
  -O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math)

# A test whose own kernels run on the executor.
function(add_executor_test name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 90-virtual CUDA_RUNTIME_LIBRARY None)
  target_compile_options(${name} PRIVATE --no-compress --expt-relaxed-constexpr)
  target_link_libraries(${name} PRIVATE ptx_executor GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS cuda)
endfunction()

add_executor_test(ptx_executor_test selftest/arithmetic_test.cu selftest/cooperation_test.cu selftest/faults_test.cu)

add_subdirectory(report)
if(TARGET logitcheck_bindings)
  add_subdirectory(module)
endif()
