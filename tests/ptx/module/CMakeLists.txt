# logitcheck._C with the executor for a device. The tests load it in place of the real one.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(emulated_module MODULE WITH_SOABI device.cpp)
set_target_properties(emulated_module PROPERTIES
  OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulated CUDA_RUNTIME_LIBRARY None)
# With its symbols hidden, the stand-in cannot be confused with a CUDA runtime that torch has loaded.
target_link_libraries(emulated_module PRIVATE
  logitcheck_bindings logitcheck_cuda ptx_executor -Wl,--exclude-libs,ALL)
